"""How sessions are kept in the table's changelog, in a way that a worker woken from a freeze cannot harm.

Compaction keeps the last record of each key, so with the session id as the key a late write from a former owner
would destroy newer state. Each worker process therefore writes under keys of its own, `<writer>/<session id>`, and
each value says how far into the events partition it is complete. Recovery takes the copy that is furthest on, and
a writer deletes the other copies after it has written its own.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from stallwatch.errors import InputError, NewerDataError
from stallwatch.stream.records import FORMAT_VERSION, Record, place_of

_PREFIX = struct.Struct(">Bq")


class StoredCopy(NamedTuple):
    # Every event of the session before this offset is in the state. Later ones may be.
    complete_before: int
    written_at_offset: int
    state: bytes


def state_key(writer: bytes, session_id: str) -> bytes:
    return writer + b"/" + session_id.encode()


def state_value(complete_before: int, state: bytes) -> bytes:
    return _PREFIX.pack(FORMAT_VERSION, complete_before) + state


def split_key(key: bytes) -> tuple[bytes, str]:
    writer, _, session_id = key.partition(b"/")
    return writer, session_id.decode(errors="replace")


class ChangelogReplay:
    """Gathers one changelog partition. Reading a stretch of it twice changes nothing."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[bytes, StoredCopy]] = {}

    def add(self, record: Record) -> None:
        """Raises `NewerDataError`, or `InputError` for a record that we did not write."""
        writer, session_id = split_key(record.key or b"")
        value = record.value
        if value is None:
            copies = self._copies.get(session_id, {})
            copies.pop(writer, None)
            if not copies:
                self._copies.pop(session_id, None)
            return
        if not session_id or len(value) <= _PREFIX.size:
            raise InputError("not a session's state")
        version, complete_before = _PREFIX.unpack_from(value)
        if version > FORMAT_VERSION:
            raise NewerDataError(f"the record {place_of(record)}", version, FORMAT_VERSION)
        copy = StoredCopy(complete_before, record.offset, value[_PREFIX.size :])
        self._copies.setdefault(session_id, {})[writer] = copy

    def take(self) -> Iterator[tuple[str, bytes, tuple[bytes, ...]]]:
        """Each session's id, its best state, and the writers that have a copy. Frees memory as it goes."""
        while self._copies:
            session_id, copies = self._copies.popitem()
            yield session_id, max(copies.values()).state, tuple(copies)
