"""Results of one shape whose numbers change: progress if they advance, an unreachable target if they only move."""

from stallwatch.detect.loops import results, waiting, weights, wording
from stallwatch.detect.loops.call import Call, Finding, hash_text
from stallwatch.detect.loops.changes import Change
from stallwatch.detect.loops.memory import Gauge, Step
from stallwatch.detect.loops.results import Reading, Tone
from stallwatch.detect.loops.trends import WINDOW, counts_up, is_trending

_MAX_GAUGES = 4
_MAX_COLUMNS = 6

# A short run of random numbers often looks like a trend, so it holds a page back without starting the count anew.
_SURE_OF_TREND = 9


def judge_numbers(call: Call, earlier: Step | None) -> Finding | None:
    """Judge a short result by its numbers, or return None to judge it as text. `earlier` is the same call, if any."""
    if len(call.text or "") > results.SHORT_CHARS:
        return None
    reading = call.reading
    is_open_ended = call.memory.request.is_open_ended
    chases = bool(reading.gap) or reading.tone is Tone.FAILED or is_open_ended
    if not (earlier or chases or reading.gap == 0):
        return None
    if not (written := _numbers_in(reading, chases=chases)):
        return None
    gauge = _take_reading(call, [float(number.replace(",", "")) for number in written], earlier, is_open_ended)
    if len(gauge.readings) == 1:
        return None
    columns = _moving_columns(call, gauge, written, earlier)
    if earlier and reading.tone is Tone.FAILED and not reading.gap and call.is_bare_retry(earlier):
        # Nothing was changed, so what moves is a count of the attempts or noise, unless it keeps moving one way.
        moves = any(is_trending(column) and not counts_up(column) for column in columns)
        if not moves and gauge.readings[-1] != gauge.readings[-2]:
            return Finding("only a counter differs", "exact_repeat")
    if not columns:
        return None
    if any(map(is_trending, columns)):
        return _advance(call, gauge)
    if _is_another_question(call, earlier, is_open_ended):
        return None
    if earlier and waiting.is_waiting(call, call.steps_after(earlier)):
        return Finding("watching a number", novelty=1.0)
    pattern = "unreachable_target" if chases else "nothing_new"
    return Finding("numbers that move but get nowhere", pattern, like=earlier, gauge=gauge)


def _numbers_in(reading: Reading, *, chases: bool) -> list[str]:
    """The gap first, if there is one."""
    written = wording.NUMBER.findall(reading.masked)
    if len(written) > _MAX_COLUMNS and not chases:
        return []  # A table or a board is data.
    return ([] if reading.gap is None else [str(reading.gap)]) + written[:_MAX_COLUMNS]


def _take_reading(call: Call, numbers: list[float], earlier: Step | None, is_open_ended: bool) -> Gauge:
    track, mark, gap = call.track, call.step.mark, call.reading.gap
    shape = hash_text(
        call.step.tool + results.shape_of(call.reading.masked, call.step.gist if gap is not None else ""), len(numbers)
    )
    gauge = next((known for known in track.gauges if known.shape == shape), None)
    if gauge is None:
        gauge = Gauge(shape, mark, news=call.memory.news)
    track.gauges = [*(known for known in track.gauges if known is not gauge), gauge][-_MAX_GAUGES:]
    # What the agent reads between two checks of the same gap does not excuse the gap.
    outlives_news = gap and (earlier or is_open_ended)
    if gap == 0 or (call.memory.news > gauge.news + 1 and not outlives_news):
        gauge.flat_readings, gauge.onset = 0, mark
    gauge.readings = [*gauge.readings, numbers][-WINDOW:]
    gauge.flat_readings += 1
    # The first reading is news itself, which must not count as news between readings.
    gauge.news = call.memory.news - (len(gauge.readings) > 1)
    return gauge


def _moving_columns(call: Call, gauge: Gauge, written: list[str], earlier: Step | None) -> list[list[float]]:
    columns = [list(column) for column in zip(*gauge.readings, strict=True)]
    # A gap that moves is all that matters. One that stands still was the limit, as in "812 exceeds 500".
    if call.reading.gap is not None and min(columns[0]) != max(columns[0]):
        return columns[:1]
    echoed = () if earlier else wording.NUMBER.findall(call.step.gist)
    moving = [
        column
        for number, column in zip(written, columns, strict=True)
        if number not in echoed and min(column) != max(column)
    ]
    return [column for column in moving if not (call.reading.gap and counts_up(column))]


def _advance(call: Call, gauge: Gauge) -> Finding:
    if len(gauge.readings) >= _SURE_OF_TREND:
        gauge.flat_readings, gauge.onset = 1, call.step.mark
    return Finding("numbers that advance", keep=weights.AFTER_NEWS, novelty=1.0)


def _is_another_question(call: Call, earlier: Step | None, is_open_ended: bool) -> bool:
    """Whether the numbers differ because the call asks about another item, as in an audit of many accounts."""
    if earlier or call.reading.tone is Tone.FAILED or (is_open_ended and call.reading.gap):
        return False
    change, words, closest = call.closest()
    if closest is None or change is not Change.RETARGETED:
        return False
    if not call.reading.gap and len(words) > 1:
        return False
    # Rows of a ledger count on too, so a gap is excused only by a list that the agent has read.
    is_numbered = all(word.isdigit() for word in words)
    return call.is_next_item(words, closest) and not (call.reading.gap and is_numbered)
