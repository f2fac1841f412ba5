"""A user's message: a new request has its own scope, but a summary or a bare "continue" is no new request."""

from stallwatch.detect.loops import wording
from stallwatch.detect.loops.memory import Evidence, LoopMemory

_OPENING_CHARS = 300
_CLOSING_CHARS = 150
# After this much quiet the agent was woken, by a person or a schedule, and did not drive the repeat itself.
_WOKEN_AFTER_SECONDS = 120.0
_CALLS_IN_A_ROUND = 3
_SHORTEST_SUMMARY = 60


def note_user_turn(memory: LoopMemory, text: str, seq: int, quiet_seconds: float) -> None:
    if len(text) > _OPENING_CHARS + _CLOSING_CHARS:
        text = f"{text[:_OPENING_CHARS]} {text[-_CLOSING_CHARS:]}"
    text = text.lower()
    request = memory.request
    was_woken = quiet_seconds >= _WOKEN_AFTER_SECONDS
    if request.replies and not was_woken and wording.CARRIES_ON.match(text):
        return
    # A summary can be worded in any way. What gives it away is that the same calls follow it each time.
    goes_round = request.calls >= _CALLS_IN_A_ROUND and not request.news and not was_woken
    could_be_summary = len(text) >= _SHORTEST_SUMMARY and not text.rstrip().endswith("?")
    request.previous_text, request.text = request.text[:_OPENING_CHARS], text
    request.replies += 1
    request.calls = request.news = 0
    if goes_round and could_be_summary and not wording.ASKS_AGAIN.search(text):
        return
    request.seq, request.excused = seq, 0.0
    request.is_open_ended = bool(wording.OPEN_ENDED.search(text))
    for track in memory.tracks.values():
        track.calls, track.gauges, track.call_alarm = Evidence(), [], None
        track.waiting_since, track.counted_to = None, 0
        if was_woken and track.talk and "?" not in track.response_text:
            track.talk.evidence = Evidence()
