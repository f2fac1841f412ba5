"""Adds what a call means to its agent's evidence, and says how close that is to a page."""

from stallwatch.detect.loops import results, volatile, weights, wording
from stallwatch.detect.loops.actions import canonical_args, gist_of
from stallwatch.detect.loops.call import UNKNOWN, Call, Finding, closest_step, hash_action
from stallwatch.detect.loops.changes import Change
from stallwatch.detect.loops.memory import ROUNDING, Alarm, Clue, Gauge, LoopMemory, Track
from stallwatch.events.text import excerpt

_SHOWN_CHARS = 72
# An earlier sighting further back than this is not where the loop began.
_ONSET_WITHIN_TURNS = 30

# Readings and turns without a trend before a page, at the default of 4 repeats.
_FLAT_READINGS = {"unreachable_target": 5, "nothing_new": 9}
_FLAT_TURNS = 10
_SAME_FAILURES = 12

_NAMES_ONLY_REPEATS = 3
_MAX_PERIOD = 10


def weigh_call(call: Call, finding: Finding) -> Alarm | None:
    track = call.track
    if finding.keep < 1:
        track.calls.drain(finding.keep)
        track.waiting_since = None
        return None
    if finding.pattern is None:
        if not call.step.is_aside:
            track.calls.drain(weights.AFTER_EXCUSED_STEP)
        return None
    limit = (call.tool_rules.repeats or call.rules.repeats) - 1
    if finding.gauge:
        return _gauge_alarm(call, finding, finding.gauge, limit)
    if finding.pattern == "endless_poll":
        poll = _poll_alarm(call, finding)
        if poll.pages or not finding.weight:
            return poll
    weight = _within_response(call, finding)
    if not weight:
        return track.call_alarm  # The response has been weighed already, and its alarm stands.
    return None if _was_asked_for(call, finding, weight) else _add_evidence(call, finding, weight, limit)


def _add_evidence(call: Call, finding: Finding, weight: float, limit: float) -> Alarm:
    like, mark = finding.like, call.step.mark
    is_recent = like and mark.turns - like.mark.turns <= _ONSET_WITHIN_TURNS
    evidence = call.track.calls
    evidence.add(_clue(call, finding, weight), like.mark if like and is_recent else mark)
    repeats = evidence.count + 1
    if finding.pattern in ("exact_repeat", "cycle"):
        repeats = min(repeats, call.step.sightings)
    is_persistent = call.step.sightings / _SAME_FAILURES > evidence.score / weights.DEFAULT_LIMIT
    if is_persistent and call.has_failed and like and sum(not known.is_aside for known in call.steps_after(like)) == 1:
        return _same_failure_alarm(call, finding, limit)
    return Alarm(evidence.score / limit, is_worth_a_nudge(evidence.score, limit), evidence.onset or mark, repeats)


def is_worth_a_nudge(score: float, limit: float) -> bool:
    """One repeat before the page."""
    return score >= max(limit - 1, 1) - ROUNDING


def would_continue_loop(
    memory: LoopMemory, track: Track, tool: str, args: object, ignored: tuple[str, ...], similarity: float
) -> bool:
    """Whether a call that has not been made yet is one of those that the agent is being warned about."""
    alarm, action = track.call_alarm, canonical_args(args, ignored)
    if not alarm or not alarm.nudges or alarm.clues or action is None:
        return False
    wanted = hash_action(track, tool, action)
    if any(step.action == wanted and step.mark.seq >= alarm.onset.seq and not step.waits for step in memory.steps):
        return True
    is_rewording = track.calls.clues[-1].pattern == "near_duplicate"
    change = closest_step(memory.steps, track, tool, gist_of(action), similarity)[0]
    return change is Change.RESPELLED or (is_rewording and change is Change.REWORDED)


def names_only_alarm(memory: LoopMemory, track: Track) -> Alarm | None:
    """Without results, a repeating run of calls is worth a nudge and never a page."""
    steps = [step for step in memory.steps if step.seed == track.seed and step.mark.seq > memory.request.seq]
    calls = [(step.tool, step.action) if step.outcome == UNKNOWN else step.mark.seq for step in steps]
    for period in range(1, min(_MAX_PERIOD, len(calls) // _NAMES_ONLY_REPEATS) + 1):
        laps = 1
        while calls[-(laps + 1) * period : -laps * period] == calls[-period:]:
            laps += 1
        run = steps[-laps * period :]
        if laps >= _NAMES_ONLY_REPEATS and len({step.response for step in run}) >= _NAMES_ONLY_REPEATS:
            clues = [
                Clue(step.mark.seq, "same_tools", 0.0, step.tool, step.gist, "", step.tool) for step in run[-period:]
            ]
            return Alarm(0.0, True, run[0].mark, laps, clues)
    return None


def _gauge_alarm(call: Call, finding: Finding, gauge: Gauge, limit: float) -> Alarm:
    readings = gauge.flat_readings - wording.times_asked(call.memory.request.text)
    turns = call.memory.turns - gauge.onset.turns
    level = min(readings / _FLAT_READINGS[finding.pattern or ""], turns / _FLAT_TURNS) * weights.DEFAULT_LIMIT / limit
    return Alarm(level, level >= 0.8, gauge.onset, gauge.flat_readings, [_clue(call, finding, 1.0)])


def _same_failure_alarm(call: Call, finding: Finding, limit: float) -> Alarm:
    """An edit that is echoed back looks like news, but does not excuse a failure that never changes."""
    step = call.step
    level = step.sightings / _SAME_FAILURES * weights.DEFAULT_LIMIT / limit
    onset = next((known for known in call.memory.steps if known.action == step.action), step).mark
    clue = _clue(call, Finding(finding.reason, "same_error", like=finding.like), 1.0)
    return Alarm(level, level >= 0.8, onset, step.sightings, [clue])


def _poll_alarm(call: Call, finding: Finding) -> Alarm:
    track, now = call.track, call.memory.last_at
    if track.waiting_since is None or track.wait_onset is None:
        track.waiting_since, track.polls = now - call.seconds_since_last, 1
        track.wait_onset = finding.like.mark if finding.like else call.step.mark
    track.polls += not call.step.is_aside
    # One long sleep is no loop, and the poll is what a person wants to see, not the sleep between two.
    is_poll = track.polls > 2 and not call.step.is_aside
    is_only_sleeping = call.step.sightings > 3 and track.polls == 1
    allowance = call.tool_rules.wait_seconds or call.rules.wait_seconds
    level = (now - track.waiting_since) / allowance if is_poll or is_only_sleeping else 0.0
    repeats = max(track.polls, call.step.sightings)
    return Alarm(level, level >= 0.8, track.wait_onset, repeats, [_clue(call, finding, 1.0)], "wait_seconds")


def _within_response(call: Call, finding: Finding) -> float:
    """Calls made together were decided together, so all of them weigh no more than one lap."""
    track = call.track
    if track.response is None or (finding.like and finding.like.response == call.step.response):
        return finding.weight
    weight = max(0.0, min(finding.weight, weights.LAP - track.response_weight))
    track.response_weight += weight
    return weight


def _was_asked_for(call: Call, finding: Finding, weight: float) -> bool:
    """Whether the user asked for so many repeats, or the agent is counting them off."""
    if finding.like is None or finding.like.action != call.step.action:
        return False
    request, track = call.memory.request, call.track
    per_time = weights.REPEAT if finding.pattern == "exact_repeat" else weights.LAP
    if request.excused < (wording.times_asked(request.text) - 1) * per_time:
        request.excused += weight
        return True
    number = wording.count_off(track.response_text) if track.response_text and not call.has_failed else None
    if number is None or number <= track.counted_to:
        return False
    track.counted_to = number
    return True


def _clue(call: Call, finding: Finding, weight: float) -> Clue:
    step, reading, like = call.step, call.reading, finding.like
    is_exact = like is not None and like.outcome == step.outcome
    return Clue(
        seq=step.mark.seq,
        pattern=finding.pattern or "",
        weight=weight,
        tool=step.tool,
        action=excerpt(step.gist, _SHOWN_CHARS),
        result=excerpt(call.text or "", _SHOWN_CHARS),
        signature=results.signature_of(step.tool, step.gist, reading.masked, call.has_failed or reading.pending),
        repeat_of=like.mark.seq if like else None,
        failed=call.has_failed,
        ignored=() if is_exact else volatile.volatile_kinds((call.text or "")[:1000].lower()),
    )
