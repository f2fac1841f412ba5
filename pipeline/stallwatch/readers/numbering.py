"""Gives events without a `seq` their position in the session."""

from collections import OrderedDict

from stallwatch.errors import StallwatchError
from stallwatch.events import Event, SessionEnd
from stallwatch.events.limits import MAX_SEQ
from stallwatch.readers.limits import MAX_OPEN_SESSIONS

# An ended session may be taken up again, and must not then start from 0.
_ENDED_REMEMBERED = 10_000


class TooManySessionsError(StallwatchError):
    """Unlike an `InputError`, which costs one record, this ends the reading of a file."""


class Numbering:
    def __init__(self) -> None:
        self._open: dict[str, int] = {}
        self._ended: OrderedDict[str, int] = OrderedDict()

    def number(self, event: Event) -> Event:
        session_id = event.session_id
        highest = self._open.get(session_id)
        if highest is None:
            highest = self._admit(session_id)
        if event.seq is None:
            event.seq = min(highest + 1, MAX_SEQ)
        if event.seq > highest:
            self._open[session_id] = event.seq
        if type(event) is SessionEnd:
            self._ended[session_id] = self._open.pop(session_id)
            if len(self._ended) > _ENDED_REMEMBERED:
                self._ended.popitem(last=False)
        return event

    def _admit(self, session_id: str) -> int:
        if len(self._open) >= MAX_OPEN_SESSIONS:
            raise TooManySessionsError(
                f"more sessions are open at once than the limit of {MAX_OPEN_SESSIONS:,}; "
                "end each with a `session_end`, or read fewer files at a time"
            )
        highest = self._open[session_id] = self._ended.pop(session_id, -1)
        return highest
