"""Measures a call's arguments: what they ask, and whether that is the same in other words or about something else."""

import math
import re
from functools import lru_cache
from operator import ne

import msgspec
from rapidfuzz import fuzz, process
from xxhash import xxh32_intdigest

from stallwatch.detect.loops.memory import UNKNOWN, LoopMemory, Step
from stallwatch.detect.loops.noise import Tags, mask_forms, untelling_names, without_labelled_ids
from stallwatch.detect.loops.text import (
    CODE,
    NUMBER,
    argument_texts,
    both_ends,
    hash_text,
    is_prose,
    skeleton,
    words_of,
)

_GIST_CHARS = 200
_NOTE_NAMES = frozenset({"thought", "thoughts", "thinking", "reasoning", "reflection", "todos", "todo", "plan"})
_SHELL_COMMENT = re.compile(r""" # [^'"\r\n]*$""", re.MULTILINE)
_NUMBERED = re.compile(r"(\D*)([0-9]{1,12})[a-z]{0,2}")
_STEM = 5
_JITTER = 0.08
_WORDS_IN_A_SLOT = 4


class Action(msgspec.Struct, gc=False):
    """What a call asks for, without the arguments that are noise."""

    # The session's tags, with this call learned.
    tags: Tags
    arguments: dict[str, str] | None = None
    digest: int = UNKNOWN
    template: int = UNKNOWN
    gist: str = ""
    # Values that were left out, which a result may echo.
    nonces: list[str] = []

    def is_note(self) -> bool:
        """Whether it only writes down thoughts or a to-do list. A "plan" of one word is a subscription."""
        arguments = self.arguments or {}
        return any(" " in arguments[name] for name in _NOTE_NAMES.intersection(arguments))

    def is_sentence(self) -> bool:
        """Whether it has one argument, and that is prose."""
        return "\n" not in self.gist and is_prose(self.gist.partition("=")[2].replace("\r", " "), 7)


def read_action(tool: str, args: object, memory: LoopMemory, ignore_args: tuple[str, ...]) -> Action:
    arguments = argument_texts(args)
    if arguments is None:
        return Action(memory.tags)
    tags, learned = memory.tags.take(tool, arguments)
    if (commentary := memory.commentary.name) in arguments:
        learned.add(commentary)
    nonces, labels = [], learned.difference(arguments)
    if ignored := untelling_names(tuple(arguments)).union(learned, ignore_args):
        nonces = [value for name, value in arguments.items() if name in ignored and len(value) > 5]
        arguments = {name: value for name, value in arguments.items() if name not in ignored}
    if labels:
        arguments = {name: without_labelled_ids(value, labels) for name, value in arguments.items()}
    text = "\n".join([f"{name}={value}" for name, value in arguments.items()])
    seed = hash_text(tool)
    template = xxh32_intdigest(skeleton(text), seed)
    return Action(tags, arguments, hash_text(text, seed), template, both_ends(text, _GIST_CHARS), nonces)


class Difference(msgspec.Struct, frozen=True, gc=False):
    """How one call's arguments differ from another's."""

    similarity: float
    added: frozenset[str]
    dropped: frozenset[str]
    # Only the order, the case, the ending of a word, a filler word, a flag or something tacked on differs.
    is_rewording: bool


@lru_cache(maxsize=2048)
def compare(gist: str, earlier: str) -> Difference:
    # Arguments that stay the same would make any two calls look alike, so only the others are compared.
    lines, earlier_lines = (_SHELL_COMMENT.sub("", text).split("\n") for text in (gist, earlier))
    now = " ".join([line.partition("=")[2] or line for line in lines if line not in earlier_lines])
    before = " ".join([line.partition("=")[2] or line for line in earlier_lines if line not in lines])
    words, earlier_words = words_of(now), words_of(before)
    added, dropped = _missing_from(earlier_words, words), _missing_from(words, earlier_words)
    if not words and not earlier_words:
        return Difference(1.0, added, dropped, is_rewording=gist != earlier and now == before)
    if len(words) > 3 and not CODE.search(now + before):
        is_rewording = not (any(map(_carries_meaning, added)) and any(map(_carries_meaning, dropped)))
    elif added and dropped:
        is_rewording = all(word.isalpha() and f"-{word}" in now + before for word in added | dropped) and " -" in now
    else:
        # In code a mark can change the meaning, and two values can change places.
        is_rewording = len(words) != len(earlier_words)
    similarity = fuzz.token_set_ratio(" ".join(words), " ".join(earlier_words)) if is_rewording else 0
    return Difference(max(similarity, fuzz.ratio(now, before)) / 100, added, dropped, is_rewording)


def _missing_from(known: tuple[str, ...], words: tuple[str, ...]) -> frozenset[str]:
    new = set(words).difference(known)
    stems = {_stem(word) for word in known} if new else ()
    return frozenset([word for word in new if not (word.isalpha() and _stem(word) in stems)])


def _stem(word: str) -> str:
    return word.removesuffix("s")[:_STEM]


def _carries_meaning(word: str) -> bool:
    return len(word) > 3 or not (word.isascii() and word.isalpha())


class Variation(msgspec.Struct, gc=False):
    """A new action beside the last few."""

    closest: Step | None = None
    similarity: float = 0.0
    is_rewording: bool = False
    # Only an id or a long number differs, and it comes from no list.
    is_nonce: bool = False
    fresh_words: int = 0
    # The words that take the place of others in the closest call, and that no recent call had.
    new_words: frozenset[str] = frozenset()
    # A hash of what stays the same while one slot takes another value, and whether the last call varied that slot.
    slot: int = UNKNOWN
    same_slot: bool = False
    # Where the new value is from: it is one more than the last, was read in a list, or a repeated call handed it out.
    is_one_more: bool = False
    is_other_number: bool = False
    counts_on: bool = False
    # One number has gone up twice by the same amount.
    keeps_stride: bool = False
    is_listed: bool = False
    is_handed_out: bool = False


def measure_variation(step: Step, recent: list[Step], memory: LoopMemory) -> Variation:
    rivals = [known for known in reversed(recent) if known.tool == step.tool and known.gist]
    words = set(words_of(step.gist))
    fresh = words.difference(*[words_of(known.gist) for known in rivals])
    variation = Variation(fresh_words=sum(map(str.isalpha, fresh)))
    if not rivals:
        return variation
    closest = rivals[process.extractOne(step.gist, [known.gist for known in rivals], scorer=fuzz.ratio)[2]]
    difference = compare(step.gist, closest.gist)
    variation.closest, variation.similarity = closest, difference.similarity
    if difference.dropped and not difference.is_rewording:
        variation.new_words = frozenset(filter(str.isalpha, difference.added & fresh))
    only_ids_differ = step.gist != closest.gist and mask_forms(step.gist) == mask_forms(closest.gist)
    if only_ids_differ or difference.is_rewording:
        variation.fresh_words = 0 if only_ids_differ or not difference.added else sum(len(word) > 3 for word in fresh)
    elif difference.dropped and not variation.fresh_words:
        # Such as 10px or e2e4.
        variation.fresh_words = int(any(not word.isdigit() and mask_forms(word) == word for word in fresh))
    if step.gist == closest.gist:
        variation.fresh_words = 1  # They differ in the middle, which is not kept.
    ids = [word for word in fresh if not word.isalpha() and len(word) > 1]
    if ids and not variation.fresh_words and all(word in memory.handed_out for word in ids):
        variation.is_handed_out = True
    elif not difference.is_rewording or (rivals[0].is_listed and difference.added and difference.dropped):
        _measure_slot(variation, step, rivals, words, memory)
    is_long_number = len(difference.added) == 1 and all(word.isdigit() and len(word) > 5 for word in difference.added)
    is_nonce = (only_ids_differ or is_long_number) and not (variation.is_listed or variation.counts_on)
    variation.is_rewording = (difference.is_rewording and not variation.is_listed) or is_nonce
    variation.is_nonce = is_nonce
    variation.similarity = 1.0 if is_nonce else variation.similarity
    return variation


def _measure_slot(variation: Variation, step: Step, rivals: list[Step], words: set[str], memory: LoopMemory) -> None:
    """A batch fills one slot with a new value each time, taken from a list or counted up."""
    latest = next((known for known in rivals if known.template == step.template), variation.closest or rivals[0])
    change = compare(step.gist, latest.gist)
    numbers = {(found[1], int(found[2]) + 1) for word in change.dropped if (found := _NUMBERED.fullmatch(word))}
    variation.is_one_more = any(
        (found[1], int(found[2])) in numbers for word in change.added if (found := _NUMBERED.fullmatch(word))
    )
    # Among several numbers that move, one goes up by one now and then by chance.
    variation.counts_on = variation.is_one_more and (len(change.added) == 1 or latest.is_one_more)
    variation.is_other_number = len(change.added) == len(change.dropped) == 1 and min(change.added).isdigit()
    alike = [known for known in rivals if known.template == step.template][:2]
    if variation.is_other_number and len(alike) == 2:
        now, last, before = (sum(_numbers(known.gist)) for known in (step, *alike))
        variation.keeps_stride = now - last == last - before > 0
        # A search by halves soon ends by itself.
        variation.counts_on |= abs(2 * abs(now - last) - abs(last - before)) <= 1 and abs(now - last) > 20
    if not (change.added and change.dropped) or sum(map(str.isalpha, change.added)) > _WORDS_IN_A_SLOT:
        return
    variation.slot = hash_text(" ".join(sorted(words - change.added)))
    variation.same_slot = any(known.slot == variation.slot for known in rivals)
    read = f"{memory.request.text}\n{memory.context}"
    # A long list outruns what is remembered of it, so an item is taken to come from where the last ones did.
    goes_on = sum(known.is_listed for known in rivals[:3]) > (not variation.same_slot)
    variation.is_listed = goes_on or all(_stands_in(word, read) for word in change.added)


def aims_alike(gist: str, earlier: str) -> bool:
    """Whether two calls that differ only in their numbers give nearly the same position, as two taps on a button do."""
    numbers, known = _numbers(gist), _numbers(earlier)
    if len(numbers) != len(known) or sum(map(ne, numbers, known)) < 2:
        return False
    return math.dist(numbers, known) <= _JITTER * math.hypot(*known)


def _numbers(gist: str) -> list[float]:
    return [float(number.replace(",", "")) for number in NUMBER.findall(gist)]


def _stands_in(word: str, text: str) -> bool:
    at = text.find(word)
    while at >= 0 and word.isascii() and (text[at - 1 : at].isalnum() or text[at + len(word) :][:1].isalnum()):
        at = text.find(word, at + 1)
    return at >= 0
