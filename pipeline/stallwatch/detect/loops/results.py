"""Measures a result: what it says apart from its noise, and how much of that the agent has seen."""

import re
from functools import lru_cache
from operator import attrgetter, ne
from typing import Literal, get_args

import msgspec
from rapidfuzz import fuzz, process

from stallwatch.detect.loops import framing, hints, noise
from stallwatch.detect.loops.framing import Boilerplate, EdgeLine, Frame, Sequel, Stamp
from stallwatch.detect.loops.memory import COMPARED_STEPS, MAX_LINES, Gauge, LoopMemory, Step
from stallwatch.detect.loops.text import NUMBER, both_ends, hash_each, hash_text, in_lines, skeleton, words_of
from stallwatch.events.text import DIGEST_PREFIX

# Up to this length a result is read whole. Of a longer one, only the ends are searched for hints.
_SHORT_CHARS = 500
# A result with no more than this to say is an acknowledgement or a refusal.
_BRIEF_CHARS = 60
_WORDS_OF_AN_EXIT_CODE = 4
_ANSWER_CHARS = 100
_SAMPLED_LINES = 12
_HEX = re.compile(r"0x[0-9a-f]{1,8}\b")
_LETTER = re.compile(r"[^\W\d_]")
_MAX_COLUMNS = 8
# A count that rises towards the 24 of "stack 24 cartons" has an end. In a long request, a number can mean anything.
_SHORT_REQUEST = 150
_LARGEST_BATCH = 60
_NUMBERS_IN_DATA = 4
# A number that has gone one way for this share of its movement is getting somewhere.
_STEADY = 0.6
_VERY_STEADY = 0.85
_MOVEMENT_KEPT = 0.85
_TEMPLATE, _WORDING = attrgetter("template"), attrgetter("wording")

Trend = Literal["advances", "rises", "counts", "varies", "wanders", "ticks", "still"]
_TRENDS: tuple[Trend, ...] = get_args(Trend)


class Tone(msgspec.Struct, frozen=True, gc=False):
    """What the hints make of a result."""

    failed: bool = False
    not_found: bool = False
    success: bool = False


class Result(msgspec.Struct, gc=False):
    """A known result. Its hashes are put into its `Step`."""

    # Without its stamps; its ends in lower case; and without any noise, where that was worth working out.
    text: str
    ends: str
    masked: str = ""
    tone: Tone = Tone()
    # The share of its lines that is new, and their number.
    novelty: float = 0.0
    new_lines: float = 0.0
    # Whether an earlier result had the same words, and how like the closest short one it is.
    same_wording: bool = False
    similarity: float = 0.0
    echoes_call: bool = False
    is_table: bool = False
    # An earlier call differed only in its numbers and ids.
    is_familiar: bool = False
    # How far a short result says that it is from its target.
    gap: float | None = None
    # What there is to remember.
    frame: Frame = Frame()
    edges: tuple[EdgeLine | None, ...] = ()
    boilerplate: Boilerplate | None = None
    lines: list[bytes] = []


def measure_result(text: str, step: Step, earlier: list[Step], memory: LoopMemory, nonces: list[str]) -> Result:
    step.exact = hash_text(text, step.failed)
    result = Result("", "", is_familiar=step.template in map(_TEMPLATE, earlier))
    if result.is_familiar or len(text) <= 2 * _SHORT_CHARS or "base64" in text:
        text = noise.without_blobs(text)
    whole, stock, body, frame_chars = _unframe(result, text, step, earlier, memory)
    for nonce in nonces:
        whole = whole.replace(nonce, noise.MASK)
    text = framing.without_lines(whole, stock) if stock else whole
    # Only a short answer drowns in boilerplate. On a long page, what stays the same shows that it is the same page.
    if len(text) > _SHORT_CHARS:
        text, stock = whole, set()
    result.text = text
    frame_chars = max(frame_chars - (len(whole) - len(text)), 0) if stock else frame_chars
    is_short = len(text) - frame_chars <= _SHORT_CHARS
    result.ends = (text if is_short else both_ends(text, _SHORT_CHARS)).lower()
    result.tone = _tone(result.ends, step.failed, is_short)
    step.failed, step.has_content = result.tone.failed, len(text) - frame_chars > _BRIEF_CHARS
    lines, step.wording, result.is_table = _read_lines(text, step.seed)
    result.lines, result.novelty = _unseen(memory.lines, lines)
    if frame_chars and 1 < len(lines) <= _SAMPLED_LINES:
        # The frame's own lines are always known, and would make a short result look familiar.
        own_lines = sum(map(bool, map(_LETTER.search, in_lines(body).split("\n"))))
        result.novelty = min(max(result.novelty, len(result.lines) / max(own_lines, 1)), 1.0)
    is_only_at_the_edge = bool(result.lines) and {lines[0], lines[-1]}.issuperset(result.lines)
    if is_only_at_the_edge and len(lines) > 4 and _has_echo_at_the_edge(result.ends, step.gist):
        result.novelty = 0.0
    result.new_lines = result.novelty * len(lines)
    result.same_wording = step.wording in map(_WORDING, earlier)
    # Masking is slow, so a long result waits for it until it looks familiar.
    if is_short or result.same_wording or (result.is_familiar and result.novelty < 0.5):
        result.masked, step.steady = _masked_short(text) if is_short else _masked(text)
        if stock:
            # So that it compares with results from before the lines were learned.
            step.steady = _masked_short(whole)[1] if is_short else _masked(whole)[1]
    if is_short:
        # An echo is in a heading or a footer. In the body, the call's words show that a write took effect.
        _measure_answer(result, step, frame_chars)
        if len(result.lines) <= 2 and (len(lines) <= 4 or is_only_at_the_edge or not result.lines):
            _compare_answer(result, step, earlier, memory)
    result.same_wording &= not result.is_table
    return result


def _unframe(
    result: Result, text: str, step: Step, earlier: list[Step], memory: LoopMemory
) -> tuple[str, set[str], str, int]:
    """The text with its stamps as they first were, its stock lines, what is inside its frame, and the frame's size."""
    sequel = _sequel(step, earlier)
    result.boilerplate, text, stock = memory.boilerplate.take(text, step.gist, sequel)
    result.frame, result.edges = memory.frame, memory.edges
    if any(result.edges) or not result.edges:
        result.edges = framing.follow_edges(result.edges, text, memory.frame.results, step.gist)
        # As with a number, a line that changes under one and the same call may be that call's news.
        if any(result.edges) and (step.failed or any(known.action != step.action for known in earlier)):
            text = framing.with_first_edges(text, result.edges)
    stamps, body = list[Stamp](), text
    # A digest looks like a receipt, but it stands for the content.
    if DIGEST_PREFIX not in text[:100]:
        result.frame, stamps, body = memory.frame.take(text, is_other_call=sequel in ("like", "unlike"))
    if stamps and not result.frame.is_proved:
        stamps = _sure_stamps(text, stamps, step.failed)
    # An exit code can pass for a stamp.
    if stamps and (exit_code := hints.EXIT_CODE.search(both_ends(text, _SHORT_CHARS).lower())):
        step.failed |= exit_code[1] != "0"
    return framing.without_stamps(text, stamps), stock, body, len(text) - len(body)


def _sequel(step: Step, earlier: list[Step]) -> Sequel:
    if not earlier or earlier[-1].action == step.action:
        return "retry" if earlier and earlier[-1].failed else "same"
    # After a failure, even a like call may get any answer. A known call shows nothing new about the harness.
    is_like = _verb(earlier[-1]) == _verb(step) and not earlier[-1].failed
    return "like" if is_like or any(known.action == step.action for known in earlier) else "unlike"


def _verb(step: Step) -> tuple[str, str]:
    """The tool and, where its first argument is a command, the program."""
    program, space, _ = step.gist.partition("\n")[0].partition(" ")
    return step.tool, program if space else ""


def _sure_stamps(text: str, stamps: list[Stamp], failed: bool) -> list[Stamp]:
    """While a number may be one tool's progress, it is noise only on a line of its own round a failure."""
    failed = _tone(text[:200].lower(), failed, True).failed
    first_break, last_break = text.find("\n"), text.rfind("\n")
    return [
        (start, stop, first)
        for start, stop, first in stamps
        if not any(map(str.isdigit, first)) or (failed and (stop <= first_break or start > last_break >= 0))
    ]


def _has_echo_at_the_edge(ends: str, gist: str) -> bool:
    edges = ends.partition("\n")[0] + ends.rpartition("\n")[2]
    return any(len(value := line.partition("=")[2]) > 3 and value in edges for line in gist.lower().split("\n"))


def _measure_answer(result: Result, step: Step, frame_chars: int) -> None:
    """A short result is also known by its words apart from its echo of the call."""
    result.gap = hints.gap_in(result.masked)
    step.count = hints.count_off(result.masked)
    answer, result.echoes_call = _without_echo(result.masked, step.gist)
    step.answer = both_ends(answer, _ANSWER_CHARS)
    # Ids and echoes make an acknowledgement long without making it say more.
    step.has_content &= (
        len(answer) - frame_chars > _BRIEF_CHARS / 2 or result.masked.count("\n") > 1 + frame_chars // 12
    )


def _compare_answer(result: Result, step: Step, earlier: list[Step], memory: LoopMemory) -> None:
    if (digest := hash_text(step.answer, step.seed).to_bytes(4)) in memory.lines:
        result.same_wording = True
    else:
        result.lines = [*result.lines, digest]
    if not result.same_wording:
        answers = [known.answer for known in earlier[-COMPARED_STEPS:] if known.answer]
        closest = process.extractOne(step.answer, answers, scorer=fuzz.ratio, score_cutoff=60)
        result.similarity = (closest[1] - 60) / 40 if closest else 0.0


@lru_cache(maxsize=1024)
def _tone(ends: str, failed: bool, is_short: bool) -> Tone:
    if ends.startswith(DIGEST_PREFIX):
        # The hash could be of a mere "ok", so it counts only in an exact repeat.
        return Tone(failed, success=not failed)
    # Long content often mentions errors without being one.
    opening = ends[:200] if is_short else ends[:60]
    if ("code" in ends or "status" in ends) and (exit_code := hints.EXIT_CODE.search(ends)):
        failed = failed or exit_code[1] != "0"
        # A bare exit code of 1 is how grep, test and diff say no.
        if exit_code[1] == "1" and len(ends) <= _BRIEF_CHARS and len(set(words_of(ends))) <= _WORDS_OF_AN_EXIT_CODE:
            return Tone(failed=True, not_found=True)
    elif not failed and hints.FAILURE.search(opening):
        failed = bool(hints.FAILURE.search(hints.NO_FAILURE.sub("", opening)))
    return Tone(
        failed=failed,
        not_found=is_short and bool(hints.NOT_FOUND.search(opening)),
        success=not failed and bool(hints.SUCCESS.search(opening)),
    )


def _read_lines(text: str, seed: int) -> tuple[list[bytes], int, bool]:
    """The hashes that the lines are known by, the hash of the result's wording, and whether it is a table.

    A line is known by its words, so that ranks, scores and times hide nothing. In a table the words do not tell the
    rows apart, so there the numbers are the content.
    """
    text = in_lines(text)
    lines = skeleton(text).split(b"\n", MAX_LINES)
    distinct = dict.fromkeys(lines)
    hashes = hash_each(distinct, seed)
    wording = sum(map(int.from_bytes, hashes)) % 2**32 or 1
    if 2 * len(distinct) < len(lines):
        rows = dict.fromkeys(text.encode(errors="replace").split(b"\n", MAX_LINES))
        if len(rows) > 2 * len(distinct):
            return hash_each(rows, seed) + hashes, wording, True
    return hashes, wording, False


def _unseen(known: bytearray, lines: list[bytes]) -> tuple[list[bytes], float]:
    """The lines to remember, and the share of the lines that is new."""
    if len(lines) > 2 * _SAMPLED_LINES:
        sample = lines[1 :: len(lines) // _SAMPLED_LINES]
        share = sum([line not in known for line in sample]) / len(sample)
        if share > 0.25:
            return lines, share
    unseen = [line for line in lines if line not in known]
    return unseen, len(unseen) / len(lines)


def _masked(text: str) -> tuple[str, int]:
    """A result without noise of a known form, and its hash, whatever the order of its lines."""
    masked = noise.mask_forms(text)
    return masked, hash_text("\n".join(sorted(masked.split("\n"))))


_masked_short = lru_cache(maxsize=1024)(_masked)


@lru_cache(maxsize=1024)
def _without_echo(answer: str, gist: str) -> tuple[str, bool]:
    """A short result's words without its numbers and the call's own words, and whether it had any of the latter."""
    asked, words = set(words_of(gist)), words_of(answer)
    own = [word for word in words if word not in asked]
    return " ".join(filter(str.isalpha, own)), len(own) < len(words)


class Numbers(msgspec.Struct, gc=False):
    """The numbers of a result, beside those of earlier results in the same words."""

    gauge: Gauge
    trend: Trend = "still"
    # A number that moved says how far along the work is.
    has_an_end: bool = False


def measure_numbers(result: Result, step: Step, same: Step | None, memory: LoopMemory, calls: int) -> Numbers | None:
    """`same` is the latest call with the same action, and `calls` how many its agent has made."""
    if result.is_table or not (step.answer or result.same_wording):
        return None
    text = _HEX.sub(lambda number: str(int(number[0], 16)), result.masked)
    if not (found := NUMBER.findall(text)):
        return None
    found = found if len(found) <= _MAX_COLUMNS else list(dict.fromkeys(found))
    echoed = () if same else NUMBER.findall(step.gist)
    values = [0.0 if number in echoed else float(number.replace(",", "")) for number in found]
    if len(values) > _MAX_COLUMNS:
        values = [sum(values[column::_MAX_COLUMNS]) for column in range(_MAX_COLUMNS)]
    # A gap is all that matters, except in a failure, where it may be the limit: "812 exceeds 500".
    if result.gap is not None and not step.failed:
        values = [result.gap]
    key = hash_text(f"{step.tool} {step.failed} {step.answer or step.wording}", step.seed)
    gauge = next((known for known in memory.gauges if known.key == key), None)
    if gauge is None or len(values) != len(gauge.values):
        is_still = gauge is None or set(values) <= set(gauge.values)
        return Numbers(Gauge(key, calls, values, values), "still" if is_still else "wanders")
    with_an_end = _with_an_end(both_ends(text, _SHORT_CHARS), values)
    if not step.failed and len(memory.request.text) < _SHORT_REQUEST:
        asked = min(hints.largest_count(memory.request.text), _LARGEST_BATCH)
        with_an_end |= {
            value for value, before in zip(values, gauge.values, strict=True) if before + 1 == value <= asked
        }
    has_an_end = any(
        value != before and value in with_an_end for value, before in zip(values, gauge.values, strict=True)
    )
    seconds = step.mark.ts - same.mark.ts if same else 0.0
    return Numbers(*_follow(gauge, values, calls, seconds, with_an_end), has_an_end)


def _with_an_end(text: str, values: list[float]) -> set[float]:
    """The values that are a share of something: a percentage, the first of two, or any that is below a total."""
    shares = {
        float(found[0].replace(",", "")) for found in NUMBER.finditer(text) if hints.OUT_OF.match(text, found.end())
    }
    shares.update(float(part) for part, whole in hints.SHARE.findall(text) if int(part) <= int(whole))
    if len(values) == _MAX_COLUMNS and shares:
        return set(values)
    return shares.union(set(values) - {max(values)}) if "total" in text else shares


def _follow(
    gauge: Gauge, values: list[float], calls: int, seconds: float, with_an_end: set[float]
) -> tuple[Gauge, Trend]:
    """How the numbers have moved, by the one that says most.

    A number `advances` if it keeps falling, or keeps rising towards an end. One that only `rises`, or `counts` the
    calls, may be the tool's own bookkeeping. One that keeps time with the clock `ticks`. Where many
    move at once, as on a board, the data `varies`.
    """
    zeros = [0.0] * len(values)
    nets, paths, trends = [], [], {"still"}
    columns = zip(values, gauge.values, gauge.lowest, gauge.net or zeros, gauge.path or zeros, strict=True)
    for value, before, lowest, net, path in columns:
        change, has_an_end = value - before, value in with_an_end
        nets.append(net * _MOVEMENT_KEPT + change)
        paths.append(path * _MOVEMENT_KEPT + abs(change))
        if not change:
            continue
        # Random numbers often fall twice running, and seldom to a new low.
        steady = _STEADY if nets[-1] > 0 or value < lowest else _VERY_STEADY
        if seconds >= 10 and any(0.8 < change / seconds / unit < 1.25 for unit in (1, 1000)):
            trends.add("ticks")
        elif abs(nets[-1]) < steady * paths[-1] or not (path or has_an_end):  # A first move is no trend.
            trends.add("wanders")
        elif has_an_end or nets[-1] < 0:
            trends.add("advances")
        else:
            trends.add("counts" if change in (1, calls - gauge.calls) else "rises")
    if sum(map(ne, values, gauge.values)) >= _NUMBERS_IN_DATA:
        trends.add("varies")
    moved = Gauge(gauge.key, calls, values, list(map(min, values, gauge.lowest)), nets, paths)
    return moved, next(trend for trend in _TRENDS if trend in trends)
