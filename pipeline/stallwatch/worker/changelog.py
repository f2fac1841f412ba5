"""How sessions are kept in the table's changelog, so that a worker that wakes from a freeze cannot damage them.

Compaction keeps the last record of each key, so with the session id as the key a late write from a former owner
would destroy newer state. Each worker process therefore writes under keys of its own, `<writer>/<session id>`, and
each value says how far into the events partition it is complete. Recovery takes the copy that is furthest on, and
a writer deletes the other copies after it has written its own.
"""

import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from stallwatch.config.kafka import KafkaConfig
from stallwatch.detect import SessionState, decode_state, encode_state
from stallwatch.errors import InputError, NewerDataError
from stallwatch.stream.blocking import KafkaWriter, read_topic
from stallwatch.stream.records import FORMAT_VERSION, Outgoing, Record, home_partition, place_of
from stallwatch.stream.topics import Topics, ensure_topics, read_layout, write_layout

# The format's version, whether the state is compressed, and `complete_before`.
_PREFIX = struct.Struct(">B?q")
# Compressing costs as much as detecting an event, so only the few large states get it. It nearly halves them.
_COMPRESS_OVER_BYTES = 10_000


class _Copy(NamedTuple):
    # Every event of the session before this offset is in the state. Later ones may be.
    complete_before: int
    written_at_offset: int
    # Decoded as it is read: holding every session in both forms would raise a worker's peak memory by a third.
    state: SessionState


def state_key(writer: bytes, session_id: str) -> bytes:
    return writer + b"/" + session_id.encode()


def state_value(complete_before: int, state: bytes) -> bytes:
    is_large = len(state) > _COMPRESS_OVER_BYTES
    return _PREFIX.pack(FORMAT_VERSION, is_large, complete_before) + (zlib.compress(state, 1) if is_large else state)


def split_key(key: bytes) -> tuple[bytes, str]:
    writer, _, session_id = key.partition(b"/")
    return writer, session_id.decode(errors="replace")


class ChangelogReader:
    """Gathers one changelog partition. Reading a stretch of it twice changes nothing."""

    def __init__(self) -> None:
        self._copies: dict[str, dict[bytes, _Copy | None]] = {}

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
        version, is_compressed, complete_before = _PREFIX.unpack_from(value)
        if version > FORMAT_VERSION:
            raise NewerDataError(f"the record {place_of(record)}", version, FORMAT_VERSION)
        copies = self._copies.setdefault(session_id, {})
        copies[writer] = None  # Should it be damaged, its key is still ours to delete.
        copies[writer] = _Copy(complete_before, record.offset, _decode(value[_PREFIX.size :], is_compressed))

    def take(self) -> Iterator[tuple[str, SessionState | None, tuple[bytes, ...]]]:
        """Each session's id, its best state (None if all are damaged), and the writers that have a copy."""
        while self._copies:
            session_id, copies = self._copies.popitem()
            best = max(filter(None, copies.values()), default=None)
            yield session_id, best.state if best else None, tuple(copies)


def _decode(stored: bytes, is_compressed: bool) -> SessionState:
    try:
        state = decode_state(zlib.decompress(stored) if is_compressed else stored)
    except zlib.error as error:
        raise InputError(f"a session's stored state is damaged: {error}") from None
    state.pack()
    return state


def move_state(config: KafkaConfig) -> int:
    """Move sessions' stored state after partitions were added, and return how many moved.

    The workers must have saved and stopped. Any number of them may run this, even twice.
    """
    partitions = ensure_topics(config)
    if (layout := read_layout(config)) and layout.state_partitions == partitions:
        return 0
    topic = Topics(config).changelog
    moves = list(_misplaced(config, partitions))
    with KafkaWriter(config) as writer:
        # Offsets of the old partition mean nothing in the new one, so any state written there later must win.
        writer.write(Outgoing(topic, keys[0], state_value(-1, state), (), home) for _, home, keys, state in moves)
        writer.flush()
        writer.write(Outgoing(topic, key, None, (), old) for old, _, keys, _ in moves for key in keys)
    write_layout(config, partitions)
    return len(moves)


def _misplaced(config: KafkaConfig, partitions: int) -> Iterator[tuple[int, int, list[bytes], bytes]]:
    """Each session's present partition, its right one, the keys of its copies, and its state."""
    readers: dict[int, ChangelogReader] = defaultdict(ChangelogReader)
    for record in read_topic(config, Topics(config).changelog):
        _, session_id = split_key(record.key or b"")
        if home_partition(session_id.encode(), partitions) != record.partition:
            with suppress(InputError):
                readers[record.partition].add(record)
    for partition, reader in readers.items():
        for session_id, state, writers in reader.take():
            if state:
                keys = [state_key(writer, session_id) for writer in writers]
                yield partition, home_partition(session_id.encode(), partitions), keys, encode_state(state)
