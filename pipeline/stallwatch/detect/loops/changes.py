"""How one request differs from another: in its wording only, or in what it is about."""

import re
from enum import Enum
from functools import lru_cache
from itertools import chain, groupby

from rapidfuzz import fuzz
from rapidfuzz.distance import Postfix, Prefix

from stallwatch.detect.loops.wording import FILLER

_TOKEN = re.compile(r"\w[\w./@:-]*\w|\w")
_ATTEMPT = re.compile(r"\b(?:attempt|try|retry)[ =#:]{0,3}\d+")
_LAST_NUMBER = re.compile(r"(\d{1,12})(\D*)$")
_MAX_FILLED_WORDS = 5
_MAX_SLOT_WORDS = 3


class Change(Enum):
    RESPELLED = "the same words, in another case, order or punctuation"
    REWORDED = "the same request in other words or with other options"
    RETARGETED = "the same request about something else"
    UNRELATED = "another request"


@lru_cache(maxsize=4096)
def compare(gist: str, earlier: str, similarity: float) -> tuple[Change, tuple[str, ...]]:
    """How `gist` differs from `earlier`, and the words that it brings in."""
    lines, earlier_lines = _lines_of_words(gist), _lines_of_words(earlier)
    # Arguments that stay the same would make any two calls look alike, so only the others are compared.
    changed = [line[1] for line in lines if line not in earlier_lines]
    earlier_changed = [line[1] for line in earlier_lines if line not in lines]
    words, earlier_words = [*chain(*changed)], [*chain(*earlier_changed)]
    if 1 < len(changed) == len(earlier_changed) == len(words) == len(earlier_words) and words != earlier_words:
        # Several one-word arguments have other values, if only each other's: another route, another cell.
        return Change.RETARGETED, tuple(sorted({*words}))
    added, dropped = {*words}.difference(earlier_words), {*earlier_words}.difference(words)
    if not added and not dropped:
        return Change.RESPELLED, ()
    if _are_other_values(dropped, added) and _fill_the_same_places(earlier_words, words, dropped, added):
        return Change.RETARGETED, tuple(sorted(added))
    score = fuzz.token_set_ratio(" ".join(words), " ".join(earlier_words)) if words and earlier_words else 100
    return Change.REWORDED if score >= similarity * 100 else Change.UNRELATED, tuple(sorted(added))


def is_alike(gist: str, earlier: str, similarity: float) -> bool:
    return fuzz.ratio(gist, earlier) >= similarity * 100


def counts_on(word: str, earlier: str) -> bool:
    """Whether `earlier` has this word with a number that is one less, as `shard6` comes before `shard7`."""
    found = _LAST_NUMBER.search(word)
    if not found:
        return False
    before = f"{word[: found.start()]}{int(found[1]) - 1:0{len(found[1]) * found[1].startswith('0')}}{found[2]}"
    return stands_in(before, earlier.lower())


def stands_in(word: str, text: str) -> bool:
    at = text.find(word)
    while at >= 0:
        if not (text[at - 1 : at].isalnum() or text[at + len(word) : at + len(word) + 1].isalnum()):
            return True
        at = text.find(word, at + 1)
    return False


def names_something_in(word: str, sources: str) -> bool:
    """Whether `word`, or a part of it if it is a path, stands in `sources` as a word of its own."""
    parts = [word, *(part.partition(".")[0] for part in word.split("/")[-2:])]
    return any(len(part) > 2 and stands_in(part, sources) for part in parts)


@lru_cache(maxsize=1024)
def _lines_of_words(gist: str) -> list[tuple[str, list[str]]]:
    lines = _ATTEMPT.sub("", gist.lower()).split("\n")
    return [(line, _TOKEN.findall(line.partition("=")[2] or line)) for line in lines]


def _are_other_values(dropped: set[str], added: set[str]) -> bool:
    if len(added) > _MAX_FILLED_WORDS or not (old := dropped - FILLER):
        return False
    return any(not any(_is_same_word(before, after) for before in old) for after in added - FILLER)


def _is_same_word(first: str, second: str) -> bool:
    """`policy` to `policies` is a second try; `order1` to `order2` is a second order."""
    if first[:3] != second[:3] or not (first + second).isalpha():
        return False
    stem = Prefix.similarity(first, second)
    return stem >= min(len(first), len(second)) - 1 and max(len(first), len(second)) - stem <= 3


def _fill_the_same_places(old: list[str], new: list[str], dropped: set[str], added: set[str]) -> bool:
    """Whether both are one template, filled in at the same few places."""
    shared = Prefix.similarity(old, new) + Postfix.similarity(old, new)
    if shared and max(len(old), len(new)) - shared <= _MAX_SLOT_WORDS:
        return True
    return _template(old, dropped) == _template(new, added)


def _template(words: list[str], values: set[str]) -> list[str]:
    return [word for word, _ in groupby(["" if word in values else word for word in words])]
