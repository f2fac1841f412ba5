"""Sorts a call into the case that decides its weight."""

from stallwatch.detect.loops import actions, results, waiting, weights, wording
from stallwatch.detect.loops.attempts import judge_attempt
from stallwatch.detect.loops.call import Call, Finding, hash_text
from stallwatch.detect.loops.memory import Step
from stallwatch.detect.loops.repeats import judge_same_action
from stallwatch.detect.loops.results import Tone
from stallwatch.events.notices import is_notice

_FAILED_WITHOUT_TEXT = 1


def judge_call(call: Call) -> Finding:
    step, action, text = call.step, call.action, call.text
    same_action = [known for known in call.memory.steps if known.action == step.action] if step.action else []
    if not text and is_notice(call.event.result):
        return _blocked(call, same_action)
    if text is None:
        return _without_result(call, same_action)
    if action is None:
        return _without_arguments(call)
    if len(text) <= results.SHORT_CHARS:
        reading = call.reading
        step.steady_outcome = hash_text(results.in_fixed_order(reading.masked), call.event.status != "ok")
        if not call.has_failed and (reading.tone is not Tone.CONTENT or actions.is_note(call.event.args)):
            step.waits = waiting.is_pause(call)
            step.is_aside = step.waits or _is_note(call)
        # A to-do list is full of "pending", and waits for nobody.
        step.waits |= reading.pending and not step.is_aside
    return judge_same_action(call, same_action) if same_action else judge_attempt(call)


def _is_note(call: Call) -> bool:
    if actions.is_note(call.event.args):
        return True
    reading = call.reading
    return (
        reading.tone is Tone.ACK and actions.is_prose(call.step.gist) and not wording.DELIVERED.search(reading.masked)
    )


def _blocked(call: Call, same_action: list[Step]) -> Finding:
    """The guard refused the call, so it would have had the result that it had before."""
    twin = same_action[-1] if same_action else None
    if twin:
        step = call.step
        step.outcome, step.steady_outcome, step.sightings = twin.outcome, twin.steady_outcome, twin.sightings + 1
    clues = call.track.calls.clues
    pattern, weight = (clues[-1].pattern, clues[-1].weight) if clues else ("exact_repeat", weights.REPEAT)
    return Finding("a call that the guard blocked", pattern, weight, twin)


def _without_result(call: Call, same_action: list[Step]) -> Finding:
    """Unknown is never equal, so only a failure that is known to recur counts."""
    if call.event.status != "ok":
        call.step.steady_outcome = _FAILED_WITHOUT_TEXT
        if same_action and same_action[-1].steady_outcome == _FAILED_WITHOUT_TEXT:
            return Finding("the same call failed again", "same_error", weights.SIMILAR_ERROR, same_action[-1])
    return Finding("its result is not known", keep=weights.AFTER_CHANGE, novelty=None)


def _without_arguments(call: Call) -> Finding:
    if novelty := call.learn():
        return call.news(novelty)
    twin = call.same_outcome()
    if call.reading.tone is Tone.FAILED and not call.reading.pending and twin and twin.response != call.step.response:
        return Finding("an error that it has met before", "same_error", weights.SIMILAR_ERROR, twin)
    return Finding("its arguments are not known", keep=weights.AFTER_CHANGE)
