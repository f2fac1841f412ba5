"""Tells waiting from repeating. A wait is judged by how long it lasts, not by how many polls it takes."""

from stallwatch.detect.loops import weights, wording
from stallwatch.detect.loops.call import Call, Finding
from stallwatch.detect.loops.memory import Step
from stallwatch.detect.loops.results import Tone

# Few models take this long to repeat themselves; an agent that does has been sleeping.
_IDLE_SECONDS = 25.0
_IDLE_TIMES_PACE = 3
# Polls closer than this wait for nothing but the model, and cost as much as any loop.
_BUSY_SECONDS = 3.0
_CALLS_IN_A_POLL = 3


def is_pause(call: Call) -> bool:
    """Whether a call is a sleep: by its command, or by its one argument being a length of time."""
    action = call.step.gist[:40].lower()
    if wording.SLEEP.search(action):
        return True
    value = action.partition("=")[2]
    if not value.replace(".", "", 1).isdecimal():
        return False
    took = (call.event.duration_ms or 0) / 1000
    return bool(wording.DURATION_NAME.search(action)) or 1 <= 0.9 * float(value) <= took <= 1.2 * float(value)


def is_waiting(call: Call, between: list[Step]) -> bool:
    """Whether the agent repeats this call, with these calls between, because it waits for something outside it."""
    reading, track = call.reading, call.track
    lap = [call.step, *between]
    if call.tool_rules.wait_seconds or wording.SLEEP.search(call.step.gist.lower()):
        return True
    # In a long lap without a sleep, a "pending" is just one of the things that the agent keeps looking at.
    is_short_lap = len({known.action for known in lap if not known.is_aside}) <= _CALLS_IN_A_POLL
    if any(known.waits and (known.is_aside or is_short_lap) for known in lap):
        return True
    if is_short_lap and reading.pending and not call.step.is_aside:
        return True
    if call.seconds_since_last < _BUSY_SECONDS:
        return False
    # A call that takes long and says nothing is a long poll; one that takes long and says much is work.
    work = 0 if reading.tone in (Tone.ACK, Tone.EMPTY) else (call.event.duration_ms or 0) / 1000
    if not call.has_failed and call.seconds_since_last - work >= max(_IDLE_SECONDS, _IDLE_TIMES_PACE * track.pace):
        return True
    return bool(wording.SAYS_WAITING.search(track.response_text.lower()))


def unchanged_poll(call: Call, twin: Step, between: list[Step]) -> Finding:
    has_slept = any(known.is_aside and known.waits for known in (call.step, *between))
    is_busy = call.seconds_since_last < _BUSY_SECONDS and not has_slept and not call.tool_rules.wait_seconds
    return Finding("a poll with no change", "endless_poll", weights.BUSY_POLL if is_busy else 0.0, twin)
