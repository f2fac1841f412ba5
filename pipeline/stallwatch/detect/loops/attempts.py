"""A call that the agent has not made before: real work, or the same attempt in disguise?"""

from stallwatch.detect.loops import changes, results, waiting, weights, wording
from stallwatch.detect.loops.call import Call, Finding
from stallwatch.detect.loops.changes import Change
from stallwatch.detect.loops.gauges import judge_numbers
from stallwatch.detect.loops.memory import Step
from stallwatch.detect.loops.novelty import learn_hash
from stallwatch.detect.loops.results import Tone
from stallwatch.detect.loops.volatile import volatile_kinds

_DISAPPOINTING = (Tone.FAILED, Tone.MISSING, Tone.EMPTY)
_SAME_REQUEST = (Change.RESPELLED, Change.REWORDED)


def judge_attempt(call: Call) -> Finding:
    if call.step.is_aside:
        return Finding("a note or a pause", novelty=None)
    novelty = call.learn()
    if len(call.text or "") > results.SHORT_CHARS:
        return _content(call, novelty) if novelty else _nothing_new(call, is_same_text=True)
    if by_numbers := judge_numbers(call, None):
        return by_numbers
    tone = call.reading.tone
    if tone in _DISAPPOINTING:
        is_new_kind = _learn_shape(call)
        # Several lines that only read like an error may be a page about one.
        if novelty and (
            is_new_kind or (call.event.status == "ok" and tone is not Tone.EMPTY and "\n" in call.reading.masked)
        ):
            return Finding(f"{tone.value}, for the first time", keep=weights.AFTER_NEW_ERROR, novelty=novelty)
        return _nothing_new(call, is_same_text=not novelty)
    if wording.DOES_NOTHING.fullmatch(call.step.gist.partition("=")[2]) and _only_echoes(call):
        return Finding("a command that does nothing", "no_op", weights.DOES_NOTHING)
    if not novelty:
        return _nothing_new(call, is_same_text=True)
    if tone is Tone.ACK:
        _count_change(call)
        return call.news(novelty)
    return _content(call, novelty)


def _content(call: Call, novelty: float) -> Finding:
    call.track.content_tool = call.step.tool
    return call.news(novelty)


def _count_change(call: Call, closest: Step | None = None) -> Finding:
    call.track.changes += 1
    call.step.changes_before = call.track.changes
    clues = call.track.calls.clues
    if closest and clues and clues[-1].failed and clues[-1].seq == closest.mark.seq:
        return Finding("what failed before now works", keep=weights.AFTER_NEWS)
    return Finding("a new action was accepted", keep=weights.AFTER_CHANGE)


def _learn_shape(call: Call) -> bool:
    """Remember what a result says apart from its numbers and what it echoes. False if that was known."""
    return learn_hash(call.memory.lines, results.shape_of(call.reading.masked, call.step.gist), call.track.seed + 1)


def _only_echoes(call: Call) -> bool:
    return len(results.shape_of(call.reading.masked, call.step.gist)) <= 60


def _nothing_new(call: Call, *, is_same_text: bool) -> Finding:
    tone, twin = call.reading.tone, call.same_outcome()
    change, words, closest = call.closest()
    if change is not Change.RETARGETED:
        call.track.works_through_list = False
    if excuse := _excuse(call, twin or closest, change):
        return _count_change(call) if tone is Tone.ACK and excuse.pattern is None else excuse
    if closest and change is Change.RETARGETED:
        if _is_past_the_end(call, words):
            return Finding("reading on past the end", "past_the_end", weights.PAST_THE_END, closest)
        if tone is Tone.CONTENT or tone is Tone.FAILED:
            change = _what_the_new_value_changes(call, words, closest, twin)
    if closest and _is_same_request(call, change, twin, is_same_text):
        like = twin or closest
        counted = [clue.seq for clue in call.track.calls.clues if clue.pattern == "near_duplicate"]
        in_a_row = all(known.is_aside or known.mark.seq in counted for known in call.steps_after(like))
        weight = weights.NEAR_DUPLICATE if in_a_row else weights.NEAR_DUPLICATE_APART
        return Finding("nearly the same call, and nothing new", "near_duplicate", weight, like)
    if tone is Tone.FAILED or tone is Tone.MISSING:
        return _error_again(call, change, twin, is_same_text)
    if tone is Tone.EMPTY:
        return Finding("another lookup found nothing", keep=weights.AFTER_CHANGE)
    if tone is not Tone.CONTENT or call.track.works_through_list:
        return _count_change(call, closest)
    return Finding("all of the result was seen before", "nothing_new", weights.NOTHING_NEW, twin)


def _excuse(call: Call, like: Step | None, change: Change) -> Finding | None:
    if like is None:
        return None
    if like.response == call.step.response:
        return Finding("one of several calls made together")
    if like.mark.seq < call.memory.request.seq:
        return Finding("the first such call for the user's new request")
    if call.step.waits or call.tool_rules.wait_seconds or any(known.waits for known in call.steps_after(like)[:1]):
        if change is Change.RETARGETED or not call.has_failed:
            return Finding("it has to wait")
        return waiting.unchanged_poll(call, like, call.steps_after(like))
    return None


def _what_the_new_value_changes(call: Call, words: tuple[str, ...], closest: Step, twin: Step | None) -> Change:
    """A value from a list is the next item of a batch. One from nowhere that changes no answer is noise."""
    is_content = call.reading.tone is Tone.CONTENT
    if is_content and (twin is None or wording.SEARCH_OR_CURSOR.match(_changed_line(call.step.gist, closest.gist))):
        # Another window on a known text, or another way to the same hits, is no new item.
        call.track.works_through_list = False
        return Change.RETARGETED
    if is_content and twin and twin.outcome != call.step.outcome and _has_ids(call):
        # Another question got another id, which may be just what was asked for.
        call.track.works_through_list = True
        return Change.RETARGETED
    is_alike = changes.is_alike(call.step.gist, closest.gist, call.rules.similarity)
    return Change.REWORDED if not call.is_next_item(words, closest) and is_alike else Change.RETARGETED


def _changed_line(gist: str, earlier: str) -> str:
    return next((line for line in gist.split("\n") if line not in earlier), "").lower()


def _has_ids(call: Call) -> bool:
    return "ids" in volatile_kinds((call.text or "")[: results.SHORT_CHARS].lower())


def _is_same_request(call: Call, change: Change, twin: Step | None, is_same_text: bool) -> bool:
    tone = call.reading.tone
    if change not in _SAME_REQUEST:
        return False
    if tone is Tone.EMPTY:
        return True
    if tone is Tone.ACK:
        # Similar edits all say "ok" and are all work.
        return change is Change.RESPELLED and twin is not None
    if tone is Tone.BRIEF:
        is_whole = call.step.gist == call.action
        return is_whole and twin is not None and twin.changes_before == call.track.changes
    return is_same_text and (twin is not None or tone is not Tone.CONTENT or change is Change.RESPELLED)


def _error_again(call: Call, change: Change, twin: Step | None, is_same_text: bool) -> Finding:
    if call.reading.tone is Tone.MISSING:
        # Looking for something else is a new question, unless the error names the same missing thing as before.
        names_the_same = twin is not None and results.names_something(call.reading.masked)
        if not names_the_same and change not in _SAME_REQUEST:
            return Finding("another lookup found nothing", keep=weights.AFTER_CHANGE)
    weight = weights.SAME_ERROR if is_same_text else weights.SIMILAR_ERROR
    if call.track.works_through_list:
        weight = weights.SAME_ERROR_FOR_NEXT_ITEM
    return Finding("another attempt met the same error", "same_error", weight, twin)


def _is_past_the_end(call: Call, words: tuple[str, ...]) -> bool:
    """Whether only a position moved on, in a tool that gave content before and now gives none."""
    if call.track.content_tool != call.step.tool or call.reading.tone is Tone.CONTENT:
        return False
    if (
        call.reading.tone is Tone.ACK
        and wording.SUCCESS.search(call.reading.masked)
        and "[]" not in call.reading.masked
    ):
        return False
    is_position = all(not word.rpartition("=")[2].strip("0123456789p:-") for word in words)
    return is_position and bool(wording.PAGING.search(call.step.gist.lower()))
