"""A call that the agent has made before."""

from stallwatch.detect.loops import changes, results, waiting, weights
from stallwatch.detect.loops.call import Call, Finding, hash_text
from stallwatch.detect.loops.gauges import judge_numbers
from stallwatch.detect.loops.memory import Step
from stallwatch.detect.loops.results import Tone

# A response may hold this many calls, equal or not, before its repeats count.
_PARALLEL_CALLS = 10


def judge_same_action(call: Call, same_action: list[Step]) -> Finding:
    twin = _find_twin(call, same_action)
    if twin is None or call.reading.gap:
        by_numbers = judge_numbers(call, same_action[-1])
        if by_numbers and by_numbers.pattern == "exact_repeat":
            return _judge_repeat(call, same_action[-1])
        if by_numbers:
            return by_numbers
    if twin:
        return _judge_repeat(call, twin)
    novelty = call.learn()
    clues = call.track.calls.clues
    if not call.has_failed and clues and clues[-1].failed and clues[-1].seq == same_action[-1].mark.seq:
        call.track.calls.drain(0.0)  # The retries were worth it.
    if not call.has_failed or len(call.text or "") > results.SHORT_CHARS:
        return call.news(novelty, "the same call gave another result")
    if not novelty and (same_error := call.same_outcome()):
        return Finding("an error that it has met before", "same_error", weights.SAME_ERROR, same_error)
    return Finding("the same call gave another error", keep=weights.AFTER_NEWS, novelty=novelty)


def _find_twin(call: Call, same_action: list[Step]) -> Step | None:
    """The latest time that this call had this result, leaving volatile parts aside."""
    step = call.step
    if not step.steady_outcome:
        for known in reversed(same_action):
            if known.outcome == step.outcome:
                step.steady_outcome = known.steady_outcome
                return known
        # Masking a long result is slow, so it waits until the call has come a second time.
        is_futile = call.has_failed and not call.reading.pending and call.is_bare_retry(same_action[-1])
        step.steady_outcome = hash_text(
            results.steady_text(call.text or "", without_numbers=is_futile), call.event.status != "ok"
        )
    return next((known for known in reversed(same_action) if known.steady_outcome == step.steady_outcome), None)


def _judge_repeat(call: Call, twin: Step) -> Finding:
    step, track = call.step, call.track
    if twin.mark.seq < call.memory.request.seq:
        return Finding("done once for each request of the user", like=twin)
    step.sightings = twin.sightings + 1
    if twin.response == step.response:
        weight = weights.IN_A_FLOOD_OF_CALLS if track.response_calls > _PARALLEL_CALLS else 0.0
        return Finding("made together with the same call", "exact_repeat", weight, twin)
    between = call.steps_after(twin)
    if waiting.is_waiting(call, between):
        return waiting.unchanged_poll(call, twin, between)
    if reason := _after_something_happened(call, twin):
        return reason
    lap = [step, *(known for known in between if step.is_aside or not known.is_aside)]
    period = len({(known.action, known.steady_outcome or known.outcome) for known in lap})
    if period == 1:
        return Finding("the same call and result", "exact_repeat", weights.REPEAT, twin)
    least = weights.LEAST_FOR_FAILED_REPEAT if call.has_failed else weights.LEAST_FOR_REPEAT
    return Finding(f"the same call and result as {period} calls ago", "cycle", max(weights.LAP / period, least), twin)


def _after_something_happened(call: Call, twin: Step) -> Finding | None:
    track = call.track
    if track.changes > twin.changes_before:
        if call.has_failed:
            return Finding("the same error after a change", "same_error", weights.FAILURE_AFTER_CHANGE, twin)
        return Finding("a check after a change", like=twin)
    if call.reading.tone is Tone.ACK and (seen := track.signals) and len(seen.states) > 1 and not seen.revisits:
        return Finding("the harness reports a new state", like=twin)
    if call.memory.news > track.others_news and _directs_others(call):
        return Finding("other agents are making progress", like=twin)
    return None


def _directs_others(call: Call) -> bool:
    gist = call.step.gist.lower()
    names_an_agent = any(name and changes.stands_in(name.lower(), gist) for name in call.memory.tracks)
    return not call.has_failed and (names_an_agent or call.reading.tone is Tone.ACK)
