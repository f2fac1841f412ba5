"""Measures what agents and users say. Nothing here writes to the memory."""

import re
from collections import Counter
from itertools import pairwise

import msgspec
from rapidfuzz import fuzz
from rapidfuzz.distance import Postfix, Prefix

from stallwatch.detect.loops.hints import QUESTION
from stallwatch.detect.loops.memory import WOKEN_AFTER_SECONDS, LoopMemory, Talk
from stallwatch.detect.loops.noise import mask_forms
from stallwatch.detect.loops.text import both_ends, hash_each, hash_text, is_unknown, skeleton, words_of

KEPT_CHARS = 400
ANSWER_CHARS = 100
_READ_CHARS = 1200
_SLOT_CHARS = 24

_CALLS_IN_A_LAP = 3
_SHORTEST_SUMMARY = 60
_SAME_ANSWER = 85

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。\uff01\uff1f])|\n")
_FENCED = re.compile(r"```.*?(?:```|$)", re.DOTALL)
# Starts with a letter and has none of the marks of a table, code or data.
_PROSE = re.compile(r"[^\W\d_][^|{}=;<>\t]{8,}")
_DIGITS = re.compile(r"\d+")
_FEWEST_CHANTED = 12
_TAIL_CHARS = 600
_LONGEST_PHRASE = 150


class Message(msgspec.Struct, gc=False):
    """An agent's message beside what has been said before."""

    text: str
    # The share of its words that nobody has said lately, or None if its text is not known.
    novelty: float | None
    similarity: float = 0.0
    # It is the last message with one word or one number changed, as in a questionnaire.
    fills_a_slot: bool = False
    has_new_number: bool = False
    is_question: bool = False
    words: list[bytes] = []


def measure_message(text: str, memory: LoopMemory, talk: Talk) -> Message:
    if is_unknown(text):
        return Message("", None)
    read = both_ends(text, _READ_CHARS)
    words = dict.fromkeys(words_of(read))
    if len(text) > _READ_CHARS:
        # The hash of the middle keeps apart long messages that share both ends.
        words[str(hash_text(text[_READ_CHARS // 2 : -_READ_CHARS // 2]))] = None
    hashes = hash_each([word.encode(errors="replace") for word in words], 0)
    new = {word: digest for word, digest in zip(words, hashes, strict=True) if digest not in memory.words}
    new_words = sum(map(str.isalpha, new))
    kept = both_ends(text, KEPT_CHARS // 2)
    message = Message(kept, new_words / max(len(words), 1), words=list(new.values()))
    message.has_new_number, message.is_question = len(new) > new_words, bool(QUESTION.search(kept))
    if talk.recent:
        kept = kept.lower()
        message.similarity = max(fuzz.ratio(kept, earlier) for earlier in talk.recent) / 100
        message.fills_a_slot = bool(new_words) and _differ_in_one_slot(kept, talk.recent[-1])
    return message


def _differ_in_one_slot(text: str, earlier: str) -> bool:
    shared = Prefix.similarity(text, earlier) + Postfix.similarity(text, earlier)
    return shared > 2 and all(2 <= len(each) - shared <= _SLOT_CHARS for each in (text, earlier))


class Reply(msgspec.Struct, gc=False):
    """A user's message. A harness speaks in that role too, with complaints, restart notices and summaries."""

    text: str
    digest: bytes
    # What the agent said last before it, and whether that is what it said before the previous one.
    answer: str
    has_same_answer: bool
    is_new_request: bool
    was_woken: bool
    follows_answer: bool
    follows_question: bool
    fills_a_slot: bool


def measure_reply(text: str, memory: LoopMemory, ts: float) -> Reply:
    request, kept = memory.request, both_ends(text, KEPT_CHARS).lower()
    digest = hash_text(_DIGITS.sub("", mask_forms(kept)), len(text) // _READ_CHARS).to_bytes(4)
    was_woken = bool(memory.last_at) and ts - memory.last_at >= WOKEN_AFTER_SECONDS
    # A summary can be worded in any way. What gives it away is that the same calls follow it each time.
    is_summary = request.calls >= _CALLS_IN_A_LAP and not request.news and len(text) >= _SHORTEST_SUMMARY
    is_repeat = (digest in memory.words and not is_unknown(text)) or (is_summary and not QUESTION.search(text[-3:]))
    answers = [track.response_text for track in memory.tracks.values() if not track.response_calls]
    answer = both_ends(" ".join(answers), ANSWER_CHARS) or request.said
    has_same_answer = request.replies <= 1 or fuzz.ratio(answer, request.answer) >= _SAME_ANSWER
    # Whatever the user says next, the agent has just answered new words with the same calls and the same answer.
    is_repeat |= has_same_answer and request.calls > 0 and not request.news and request.replies > 1
    return Reply(
        text=kept,
        digest=digest,
        answer=answer,
        has_same_answer=has_same_answer,
        is_new_request=was_woken or not is_repeat,
        was_woken=was_woken,
        follows_answer=any(answers) and not is_summary,
        follows_question=any(map(QUESTION.search, answers)),
        fills_a_slot=not is_repeat and _differ_in_one_slot(kept, request.text),
    )


def shares_words(text: str, other: str) -> bool:
    return any(len(word) > 2 or not word.isascii() for word in set(words_of(text)).intersection(words_of(other)))


class Chant(msgspec.Struct, gc=False):
    """One sentence said over and over within a message."""

    sentence: str
    count: int
    has_counter: bool = False


def find_chant(text: str) -> Chant | None:
    if len(text) < 12 * _FEWEST_CHANTED:
        return None
    # Most messages fail this quick look.
    bare = skeleton(text)
    if all(bare.count(bare[at : at + 12]) < _FEWEST_CHANTED for at in (len(bare) // 2, len(bare) * 7 // 8)):
        return None
    prose = _FENCED.sub("", text)
    if chant := _chanted_sentence(prose) or _chanted_phrase(prose):
        return chant
    chant = _chanted_sentence(_DIGITS.sub("0", prose))
    return Chant(chant.sentence, chant.count, has_counter=True) if chant else None


def _chanted_sentence(text: str) -> Chant | None:
    sentences = list(filter(None, map(str.strip, _SENTENCE_END.split(text))))
    counts = Counter(sentences).items()
    chanted = {sentence: count for sentence, count in counts if count >= _FEWEST_CHANTED and _PROSE.fullmatch(sentence)}
    # A line that recurs between other lines is a report; a chant has little else in it.
    in_a_row = sum(first in chanted and second in chanted for first, second in pairwise(sentences))
    if not chanted or in_a_row < 0.8 * sum(chanted.values()):
        return None
    return Chant(*max(chanted.items(), key=lambda item: item[1]))


def _chanted_phrase(text: str) -> Chant | None:
    tail = text[-_TAIL_CHARS:]
    period = tail.find(tail[:_LONGEST_PHRASE], 1)
    if len(tail) < _TAIL_CHARS or not 0 < period <= _LONGEST_PHRASE or tail[period:] != tail[:-period]:
        return None
    phrase = tail[:period]
    is_words = (
        (" " in phrase or not phrase.isascii()) and "\n" not in phrase and sum(map(str.isalpha, phrase)) > period / 2
    )
    return Chant(phrase.strip(), text.count(phrase)) if is_words else None
