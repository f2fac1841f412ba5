"""stallwatch's own events."""

from collections.abc import Iterable
from typing import Any

from stallwatch.events import Event, decode_event
from stallwatch.events.codec import EVENT_TYPES
from stallwatch.readers.reader import Reader

_TYPES = {name.replace("_", "") for name in EVENT_TYPES}


class EventsReader(Reader):
    name = "events"

    decode = staticmethod(decode_event)

    @staticmethod
    def recognises(record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        fields = {key.strip().lower(): value for key, value in record.items()}
        return "session_id" in fields and "".join(filter(str.isalpha, str(fields.get("type")).lower())) in _TYPES

    def read(self, record: Event) -> Iterable[Event]:
        return (record,)
