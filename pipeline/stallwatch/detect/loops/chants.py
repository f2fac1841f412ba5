"""One sentence said over and over within a single message."""

import re
from collections import Counter
from itertools import pairwise

CHANT_SENTENCES = 12

_SENTENCE_END = re.compile(r"(?<=[.!?。])\s*|\n")
_FENCED = re.compile(r"```.*?(?:```|$)", re.DOTALL)
# Starts with a letter and has none of the marks of a table, code or data.
_PROSE = re.compile(r"[^\W\d_][^|{}=;<>\t]{8,}")
_PROBE_CHARS = 8
_TAIL_CHARS = 600
_LONGEST_PHRASE = 150


def find_chant(text: str) -> tuple[str, int] | None:
    """The sentence that a message chants, and how often it comes."""
    late = len(text) * 7 // 8
    middle = len(text) // 2
    if (
        max(text.count(text[middle : middle + _PROBE_CHARS]), text.count(text[late : late + _PROBE_CHARS]))
        < CHANT_SENTENCES
    ):
        return None
    prose = _FENCED.sub("", text)
    sentences = list(filter(None, map(str.strip, _SENTENCE_END.split(prose))))
    chanted = {
        sentence: count
        for sentence, count in Counter(sentences).items()
        if count >= CHANT_SENTENCES and _PROSE.fullmatch(sentence)
    }
    # A line that recurs between other lines is a report; a chant has little else in it.
    in_a_row = sum(first in chanted and second in chanted for first, second in pairwise(sentences))
    if chanted and in_a_row >= 0.8 * sum(chanted.values()):
        return max(chanted.items(), key=lambda item: item[1])
    return _unpunctuated_chant(prose)


def _unpunctuated_chant(text: str) -> tuple[str, int] | None:
    tail = text[-_TAIL_CHARS:]
    period = tail.find(tail[:_LONGEST_PHRASE], 1)
    if len(tail) < _TAIL_CHARS or not 0 < period <= _LONGEST_PHRASE or tail[period:] != tail[:-period]:
        return None
    phrase = tail[:period]
    is_words = " " in phrase and "\n" not in phrase and sum(map(str.isalpha, phrase)) > period / 2
    return (phrase.strip(), text.count(phrase)) if is_words else None
