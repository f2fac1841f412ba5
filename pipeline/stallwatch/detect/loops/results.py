"""What a result says, apart from what changes on every run."""

import re
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from xxhash import xxh32_hexdigest

from stallwatch.detect.loops import wording
from stallwatch.detect.loops.unknown import is_unknown
from stallwatch.detect.loops.volatile import MASK, mask_digits, mask_volatile
from stallwatch.events.notices import is_notice, without_notices
from stallwatch.events.text import DIGEST_PREFIX, NOTICE_PREFIX
from stallwatch.events.values import as_text

SHORT_CHARS = 400
_ECHOED_UP_TO_WORDS = 24
_PARAGRAPH_CHARS = 50
_RANKED_HITS = 3
_BRIEF_CHARS = 48
_MAX_MASKED_CHARS = 16_000

_RANKS = re.compile(r"^\W?\d{1,2}[.)\]] ", re.MULTILINE)
_SCORES = re.compile(r"(?<=score)\W{1,3}0\.\d+")
_EMPTY_LIST = re.compile(r"(?<!rors)(?<!ings)[\"']: ?\[\]")
_QUOTATION = re.compile(r"(?<!\w)['\"`]([^\n]*?)['\"`](?![\w:])")
_SHELL_FRAME = re.compile(r"</?\w*>?|\b(?:process|std(?:out|err)|output)\b|[\"{}\[\]:,]")
_MARKUP = re.compile(r"</?\w+>")
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[^\W\d]+")
_NAME = re.compile(r"\w:? ['\"`][^'\"`\s§]{2,80}['\"`]| /?\w+/[\w./-]+")


class Tone(Enum):
    FAILED = "an error"
    MISSING = "an error that says something does not exist"
    EMPTY = "nothing found"
    ACK = "a bare acknowledgement"
    # Too short to tell from an acknowledgement, unless the agent is plainly asking the same thing again.
    BRIEF = "a brief answer"
    CONTENT = "content"


class Reading(NamedTuple):
    """A short result, or the two ends of a long one."""

    masked: str
    tone: Tone
    pending: bool
    gap: float | None


def result_text(result: Any, nonces: Iterable[str] = ()) -> str | None:
    """The result as lines, without our own warnings or echoes of `nonces`. None if it is not known."""
    if result is None:
        return None
    text = as_text(result)
    if NOTICE_PREFIX in text:
        text = "" if is_notice(result) else as_text(without_notices(result))
    if text[:1] in "{[" and "\n" not in text:
        text = text.replace("},", "}\n").replace("[{", "[\n{").replace("}]", "}\n]").replace("\\n", "\n")
        if 0 < text.count('","') * _PARAGRAPH_CHARS < len(text):
            text = text.replace('","', "\n").replace('["', "[\n").replace('"]', "\n]")
    if text.count("score", 0, 4000) >= _RANKED_HITS:
        text = _SCORES.sub("", text)
    for nonce in nonces:
        text = text.replace(nonce, MASK)
    if "\n2" in text and _RANKS.search(text, 0, 200):
        # The same hits in another order are the same hits.
        text = _RANKS.sub("", text)
    text = text.rstrip()
    return None if is_unknown(text) else text


def read(text: str, failed: bool) -> Reading:
    half = SHORT_CHARS // 2
    if len(text) <= SHORT_CHARS:
        return _read_short(text, failed)
    ends = _read_short(f"{text[:half]}\n{text[-half:]}", failed)
    # Long content often mentions errors or emptiness without being either.
    exit_code = wording.EXIT_CODE.search(ends.masked)
    opens_with_failure = ends.tone is Tone.FAILED and wording.FAILURE.search(ends.masked, 0, 30)
    is_failure = failed or (exit_code[1] != "0" if exit_code else opens_with_failure)
    is_wordy_ack = len(text) < 4 * SHORT_CHARS and wording.SUCCESS.search(ends.masked[:80].partition("\n")[0])
    tone = Tone.FAILED if is_failure else Tone.ACK if is_wordy_ack else Tone.CONTENT
    pending = _is_pending(ends.masked[-100:], ends.tone) or bool(wording.PENDING_STATUS.search(ends.masked))
    return Reading(ends.masked, tone, pending, None)


@lru_cache(maxsize=2048)
def _read_short(text: str, failed: bool) -> Reading:
    masked = _steady(text.lower().strip())
    words = masked
    if ("code" in words or "status" in words) and (exit_code := wording.EXIT_CODE.search(words)):
        failed = failed or exit_code[1] != "0"
        words = _SHELL_FRAME.sub(" ", words.replace(exit_code[0], " ")).strip()
    elif "<" in words:
        words = _MARKUP.sub(" ", words).strip()
    tone = _tone(words, failed)
    return Reading(masked, tone, _is_pending(words, tone), wording.gap_in(words))


def _steady(text: str) -> str:
    masked = mask_volatile(text)
    masks = masked.count(MASK)
    # A page of nothing but ids or times is data, not noise.
    return text if masks >= 5 and len(_WORD.findall(masked)) < masks else masked


def _is_pending(words: str, tone: Tone) -> bool:
    if wording.TRY_LATER.search(words):
        return True
    return (
        tone not in (Tone.FAILED, Tone.MISSING)
        and bool(wording.PENDING.search(words))
        and not wording.FINISHED.search(words)
    )


def _tone(words: str, failed: bool) -> Tone:
    opening = words[:120]
    if not failed and wording.FAILURE.search(opening):
        failed = bool(wording.FAILURE.search(wording.NO_FAILURE.sub("", opening)))
    if words.startswith(DIGEST_PREFIX):
        # A hash could be of a mere "ok", so it counts only in an exact repeat.
        return Tone.FAILED if failed else Tone.ACK
    is_blank = not any(map(str.isalpha, words)) and len(words) < 8
    if failed:
        return Tone.MISSING if is_blank or wording.NOT_THERE.search(words) else Tone.FAILED
    if wording.PASSED.search(words):
        return Tone.BRIEF
    if words in ("[]", "{}", "null", "none") or (len(words) < 200 and wording.NOTHING_FOUND.search(words)):
        return Tone.EMPTY
    if words in ("", "0", "1") or wording.SUCCESS.search(words):
        return Tone.ACK
    if len(words) < 120 and _EMPTY_LIST.search(words):
        return Tone.EMPTY
    return Tone.BRIEF if len(words) <= _BRIEF_CHARS else Tone.CONTENT


@lru_cache(maxsize=1024)
def shape_of(masked: str, action: str) -> str:
    """A short result without its numbers and without the words that it echoes from the call."""
    echoed = {*_WORD.findall(action.lower())} - wording.FILLER
    if len(echoed) > _ECHOED_UP_TO_WORDS:
        # A long argument shares words with any answer by chance, so there only quoted words are echoes.
        echoed.intersection_update(_WORD.findall(" ".join(_QUOTATION.findall(masked))))
    # An error echoes the call in one line. A text that has the call's words all through is about them.
    if "\n" in masked and sum(not echoed.isdisjoint(_WORD.findall(line)) for line in masked.split("\n")) > 1:
        echoed.clear()
    return " ".join([word for word in _WORD.findall(masked) if word not in echoed and word not in wording.FILLER])


def steady_text(text: str, *, without_numbers: bool) -> str:
    """A long result without its volatile parts, its lines in a fixed order."""
    start = text[:_MAX_MASKED_CHARS].lower()
    return in_fixed_order(mask_digits(start) if without_numbers else _steady(start)) + text[_MAX_MASKED_CHARS:]


def in_fixed_order(text: str) -> str:
    return "\n".join(sorted(text.split("\n"))) if "\n" in text else text


def names_something(masked: str) -> bool:
    """Whether an error names a thing, in quotes or as a path."""
    return bool(_NAME.search(masked))


@lru_cache(maxsize=1024)
def signature_of(tool: str, action: str, masked: str, is_fault: bool) -> str:
    """A tool's fault is the same fault whatever was asked of it; any other loop is told by its call too."""
    asked = "" if is_fault else _DIGITS.sub("", mask_volatile(action.lower()))
    return xxh32_hexdigest(f"{tool}\n{asked}\n{shape_of(masked, action)}".encode(errors="replace"))
