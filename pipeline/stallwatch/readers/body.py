"""Events from the body of a request."""

import io

from stallwatch.errors import InputError
from stallwatch.events import DeadLetter, Event, decode_event
from stallwatch.readers.chunks import GZIP_MAGIC, utf8_chunks
from stallwatch.readers.splitter import Splitter

# A body of nothing but short bad lines must not turn into millions of dead letters.
MAX_REJECTED = 10_000


def read_body(body: bytes, place: str = "line") -> tuple[list[Event], list[DeadLetter]]:
    """Read JSON lines or an array, as untidy as a file may be. A dead letter's place is like `line:12`.

    Absent `seq` and `ts` stay absent. The caller has already decompressed the body and limited its size.
    """
    rejected: list[DeadLetter] = []

    def reject(reason: str, data: bytes) -> None:
        if len(rejected) >= MAX_REJECTED:
            raise InputError(f"over {MAX_REJECTED:,} records are unreadable; {rejected[0].place}: {rejected[0].reason}")
        if splitter.arrays_opened:
            reason = f"element {len(events) + len(rejected) + 1}: {reason}"
        record = data.decode(errors="replace")
        rejected.append(DeadLetter(place=f"{place}:{splitter.line}", reason=reason, record=record))

    if body.startswith(GZIP_MAGIC):
        raise InputError("the body is compressed; send it with the header Content-Encoding: gzip")
    splitter = Splitter(utf8_chunks(io.BytesIO(body)), decode_event, reject)
    events: list[Event] = []
    for event in splitter:
        events.append(event)
    return events, rejected
