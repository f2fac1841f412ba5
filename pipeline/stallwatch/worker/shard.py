"""The sessions of one partition: records in, records out. No I/O and no clock."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from stallwatch.detect import Detector, SessionState, SessionTracker, decode_state, encode_state
from stallwatch.detect.tracker import Changes
from stallwatch.errors import InputError
from stallwatch.events import Alert, DeadLetter, Decision, Event, Replay, SessionStart, encode_event
from stallwatch.events.privacy import Redactor
from stallwatch.stream.records import (
    DECISION,
    FORGET,
    FORMAT,
    REKEYED,
    Outgoing,
    Record,
    dead_letter,
    event_record,
    fill_time,
    home_partition,
    is_order,
    json_record,
    place_of,
    read_event,
    read_json,
    replay_headers,
    replay_of,
)
from stallwatch.stream.topics import Topics
from stallwatch.worker.changelog import ChangelogReader, state_key, state_value

MAX_HELD_BYTES = 32 << 20
MAX_DORMANT_BYTES = 64 << 20

log = logging.getLogger(__name__)

_LOG_APPEND_TIME = 1
# Small enough that sending it on cannot fail.
_MAX_ORDER_BYTES = 500_000

# Events swapped by a producer's retry arrive well within this, and a page that waits for them is still sent in 1 s.
_SWAP_SECONDS = 0.3
# A re-keyed event may have to wait for another worker. Counted from when this partition has been read to its end.
_REKEY_SECONDS = 10.0
_REKEYING_REMEMBERED_SECONDS = 600.0
# By then the core has dropped the loop evidence of a session that finished its work.
_DORMANT_AFTER_SECONDS = 300.0


class Arrival(NamedTuple):
    event: Event
    seq: int
    offset: int
    heard_at: float
    replay: Replay | None
    size: int


@dataclass(slots=True)
class _Wait:
    since: float
    first_offset: int
    by_seq: dict[int, Arrival] = field(default_factory=dict)


def is_early(event: Event, seq: int, state: SessionState | None) -> bool:
    """Whether events before this one are missing and may still come."""
    if state is None:
        return seq > 0 and not isinstance(event, SessionStart)
    return len(state.seen) == 2 and seq > state.seen[-1]


class ReorderBuffer:
    """Holds back events that are ahead of a gap in `seq`, so that detection sees each session in order.

    A producer's retry can swap a few events, and re-keying gathers a session from many partitions in any order.
    Gaps are also allowed, so nothing waits for long, and a session that has had a real gap never waits again.
    """

    def __init__(self) -> None:
        # In the order of their first held event, which is also the order of `since` and of `first_offset`.
        self.sessions: dict[str, _Wait] = {}
        self._bytes = 0

    def hold(self, arrival: Arrival, now: float) -> None:
        wait = self.sessions.setdefault(arrival.event.session_id, _Wait(now, arrival.offset))
        if wait.by_seq.setdefault(arrival.seq, arrival) is arrival:
            self._bytes += arrival.size

    def take_following(self, session_id: str, seq: int) -> list[Arrival]:
        """The held events that run on without a gap from `seq`."""
        wait = self.sessions[session_id]
        run = []
        while arrival := wait.by_seq.pop(seq := seq + 1, None):
            run.append(arrival)
            self._bytes -= arrival.size
        if not wait.by_seq:
            del self.sessions[session_id]
        return run

    def take_session(self, session_id: str) -> list[Arrival]:
        wait = self.sessions.pop(session_id, None)
        arrivals = [wait.by_seq[seq] for seq in sorted(wait.by_seq)] if wait else []
        self._bytes -= sum(arrival.size for arrival in arrivals)
        return arrivals

    def take_overdue(self, held_before: float) -> list[Arrival]:
        """The sessions that have waited since before this time, and more of the oldest if the buffer is full."""
        arrivals: list[Arrival] = []
        while self.sessions:
            session_id, wait = next(iter(self.sessions.items()))
            if wait.since >= held_before and self._bytes <= MAX_HELD_BYTES:
                break
            arrivals += self.take_session(session_id)
        return arrivals

    def first_offset(self) -> int | None:
        """No offset from here on may be committed, as held events live only in memory."""
        return next(iter(self.sessions.values())).first_offset if self.sessions else None


class DormantSessions:
    """Sessions that are over but may go on, oldest first. Encoded, they take little memory and no time in a tick."""

    def __init__(self) -> None:
        self._states: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._bytes = 0

    def add(self, state: SessionState) -> None:
        encoded = encode_state(state)
        self._states[state.session_id] = state.last_heard_at, encoded
        self._bytes += len(encoded)

    def take(self, session_id: str) -> SessionState | None:
        if not (found := self._states.pop(session_id, None)):
            return None
        self._bytes -= len(found[1])
        return decode_state(found[1])

    def drop_oldest(self, heard_before: float) -> list[str]:
        """Drop those last heard before this time, and more if there are too many. Returns their ids."""
        dropped = []
        while self._states:
            session_id, (heard_at, encoded) = next(iter(self._states.items()))
            if heard_at >= heard_before and self._bytes <= MAX_DORMANT_BYTES:
                break
            del self._states[session_id]
            self._bytes -= len(encoded)
            dropped.append(session_id)
        return dropped


@dataclass
class Context:
    """What the shards of one worker share."""

    topics: Topics
    detector: Detector
    partitions: int
    writer: bytes
    redactor: Redactor = field(default_factory=Redactor)
    # Until then, events are likely to reach their partition late and out of order.
    rekeying_until: float = 0.0
    # So many sessions have changed since the last checkpoint that each further one is packed at once.
    is_crowded: bool = False


@dataclass
class Outputs:
    """What must reach the broker before the state that caused it may be saved."""

    alerts: list[Outgoing] = field(default_factory=list)
    dead_letters: list[Outgoing] = field(default_factory=list)
    rekeyed: list[Outgoing] = field(default_factory=list)
    # With neither a key nor a `seq`, only their times can put events from several partitions in order.
    unnumbered: list[tuple[float, Outgoing]] = field(default_factory=list)
    # Events of a run that began `seq` again. The sink knows no session, so it is told their new numbers.
    renumbered: list[Outgoing] = field(default_factory=list)
    last_fault: str = ""

    def records(self) -> list[Outgoing]:
        by_time = sorted(self.unnumbered, key=lambda timed: timed[0])
        return [*self.alerts, *self.dead_letters, *self.rekeyed, *self.renumbered, *(record for _, record in by_time)]


class Shard:
    """Is given its changelog with `restore`, then `open`ed, and from then on takes events."""

    def __init__(self, partition: int, context: Context) -> None:
        self.partition = partition
        self.tracker = SessionTracker(context.detector)
        self.is_open = False
        # The next offset of the events partition, and the last one of the changelog that we read or wrote.
        self.position = 0
        self.changelog_offset: int | None = None
        # Every event that reached the broker before this time has been read.
        self.caught_up_at = 0.0
        self._appended_at = 0.0
        self._context = context
        self._changelog = ChangelogReader()
        self._waiting = ReorderBuffer()
        self._dormant = DormantSessions()
        self._writers: dict[str, tuple[bytes, ...]] = {}
        self._only_us = (context.writer,)

    def restore(self, records: Iterable[Record]) -> None:
        for record in records:
            self.changelog_offset = record.offset
            try:
                self._changelog.add(record)
            except InputError as error:
                log.warning("skipped %s: %s", place_of(record), error)

    def open(self, position: int) -> None:
        for session_id, state, writers in self._changelog.take():
            self._writers[session_id] = writers
            self.tracker.sessions[session_id] = state or SessionState(session_id=session_id)
            if state is None:
                self.tracker.forget(session_id)  # So that the next checkpoint deletes the damaged record.
        self.position, self.is_open = position, True

    def take(self, records: Iterable[Record], now: float, outputs: Outputs) -> None:
        for record in records:
            try:
                if record.headers and is_order(record):
                    self._take_order(record, outputs)
                else:
                    self._take_event(record, now, outputs)
            except InputError as error:
                self._add_dead_letter(dead_letter(place_of(record), str(error), record.value), outputs)

    def release_overdue(self, now: float, outputs: Outputs) -> None:
        rekeying = now < self._context.rekeying_until
        held_before = self.caught_up_at - _REKEY_SECONDS if rekeying else now - _SWAP_SECONDS
        for arrival in self._waiting.take_overdue(held_before):
            self._observe(arrival, outputs)

    def complete_before(self) -> int:
        """The offset that may be committed once the present state is saved."""
        first_held = self._waiting.first_offset()
        return self.position if first_held is None else first_held

    def read_up_to(self) -> float:
        """The time up to which a session without events has really been silent."""
        return max(self.caught_up_at, self._appended_at)

    def tick(self, read_up_to: float, outputs: Outputs) -> None:
        self._raise(self.tracker.tick(read_up_to), None, outputs)

    def take_changes(self) -> Changes:
        """What the next checkpoint must save and delete. Sessions that are over and saved already become dormant."""
        changed, freed = self.tracker.take_changes()
        sessions, now = self.tracker.sessions, self.read_up_to()
        busy = {state.session_id for state in changed}.union(self._waiting.sessions)
        quiet_since = now - _DORMANT_AFTER_SECONDS
        over = [state for state in sessions.values() if state.last_heard_at < quiet_since and not state.is_open]
        for state in sorted(over, key=attrgetter("last_heard_at")):
            if state.session_id not in busy:
                self._dormant.add(sessions.pop(state.session_id))
        dropped = self._dormant.drop_oldest(now - self.tracker.detector.config.remember_ended_seconds)
        return Changes(changed, freed + dropped)

    def summaries(self, states: Iterable[SessionState]) -> list[Outgoing]:
        topic = self._context.topics.sessions
        return [json_record(topic, state.session_id, state.summary()) for state in states]

    def state_writes(self, states: Iterable[SessionState], complete_before: int) -> Iterator[Outgoing]:
        us = self._context.writer
        for state in states:
            session_id = state.session_id
            if self.tracker.sessions.get(session_id) is state:
                state.pack()
                yield self._changelog_record(us, session_id, state_value(complete_before, encode_state(state)))
                others = (writer for writer in self._writers.get(session_id, ()) if writer != us)
                yield from (self._changelog_record(writer, session_id, None) for writer in others)
                self._writers[session_id] = self._only_us

    def state_deletions(self, session_ids: Iterable[str]) -> Iterator[Outgoing]:
        for session_id in session_ids:
            yield from (
                self._changelog_record(writer, session_id, None) for writer in self._writers.pop(session_id, ())
            )

    def _take_event(self, record: Record, now: float, outputs: Outputs) -> None:
        event = self._context.redactor.event(read_event(record))
        session_id = event.session_id
        state = self.tracker.sessions.get(session_id) or self._wake(session_id)
        # The core dates an event that may be a copy, since with a later time it would look like a new one.
        if state is None or event.seq is None or event.seq > state.last_seq:
            fill_time(event, record)
        replay = None
        if record.headers:
            replay = replay_of(record)
            if REKEYED in record.headers:
                self._context.rekeying_until = now + _REKEYING_REMEMBERED_SECONDS
        key = session_id.encode()
        if record.key != key or (state is None and not self._is_home(key)):
            self._rekey(record, event, replay, now, outputs)
            return
        heard_at = now
        if record.timestamp_type == _LOG_APPEND_TIME and now >= self._context.rekeying_until:
            heard_at = self._appended_at = min(record.timestamp / 1000, now)
        size = len(record.value or b"")
        if event.seq is None:
            event.seq = record.offset
            self._release(session_id, outputs)
        elif is_early(event, event.seq, state):
            self._waiting.hold(Arrival(event, event.seq, record.offset, heard_at, replay, size), now)
            return
        self._observe(Arrival(event, event.seq, record.offset, heard_at, replay, size), outputs)
        if session_id in self._waiting.sessions:
            for arrival in self._waiting.take_following(session_id, event.seq):
                self._observe(arrival, outputs)

    def _take_order(self, record: Record, outputs: Outputs) -> None:
        key = record.key or b""
        if len(key) + len(record.value or b"") > _MAX_ORDER_BYTES:
            raise InputError("too large for an order")
        if not self._is_home(key):  # It was sent before partitions were added.
            headers = tuple(header for header in (FORMAT, DECISION, FORGET) if header in record.headers)
            outputs.rekeyed.append(Outgoing(record.topic, key, record.value, headers, self._home(key)))
        elif DECISION in record.headers:
            decision = read_json(record, Decision)
            self._wake(decision.session_id)
            self._release(decision.session_id, outputs)
            self.tracker.apply(decision)
        elif FORGET in record.headers:
            session_id = key.decode(errors="replace")
            self._wake(session_id)
            self._waiting.take_session(session_id)
            self.tracker.forget(session_id)
        else:
            raise InputError("an order that this version of stallwatch does not know")

    def _rekey(self, record: Record, event: Event, replay: Replay | None, now: float, outputs: Outputs) -> None:
        self._context.rekeying_until = now + _REKEYING_REMEMBERED_SECONDS
        if event.seq is None and record.key == event.session_id.encode():
            event.seq = record.offset
        copy = event_record(record.topic, event, replay)
        copy = copy._replace(headers=(REKEYED, *copy.headers), partition=self._home(copy.key))
        if event.seq is None:
            outputs.unnumbered.append((event.ts or 0.0, copy))
        else:
            outputs.rekeyed.append(copy)

    def _release(self, session_id: str, outputs: Outputs) -> None:
        for arrival in self._waiting.take_session(session_id):
            self._observe(arrival, outputs)

    def _observe(self, arrival: Arrival, outputs: Outputs) -> None:
        try:
            alerts = self.tracker.observe(arrival.event, arrival.heard_at, arrival.replay)
        except Exception as error:  # A fault in a detector would otherwise stop this partition for good.
            place = f"{self._context.topics.events}[{self.partition}]@{arrival.offset}"
            self._add_dead_letter(
                dead_letter(place, f"detection failed: {error!r}", encode_event(arrival.event)), outputs
            )
        else:
            if self._context.is_crowded:
                self.tracker.sessions[arrival.event.session_id].pack()
            if alerts:
                self._raise(alerts, arrival.replay, outputs)
            if arrival.event.seq != arrival.seq:
                outputs.renumbered.append(event_record(self._context.topics.events, arrival.event, arrival.replay))

    def _wake(self, session_id: str) -> SessionState | None:
        if state := self._dormant.take(session_id):
            self.tracker.sessions[session_id] = state
        return state

    def _raise(self, alerts: list[Alert], replay: Replay | None, outputs: Outputs) -> None:
        topic, headers = self._context.topics.alerts, replay_headers(replay)
        outputs.alerts += (json_record(topic, alert.session_id or "", alert, *headers) for alert in alerts)

    def _add_dead_letter(self, letter: DeadLetter, outputs: Outputs) -> None:
        outputs.dead_letters.append(json_record(self._context.topics.dead_letters, letter.place, letter))
        outputs.last_fault = f"{letter.place}: {letter.reason[:200]!r}"

    def _home(self, key: bytes) -> int:
        return home_partition(key, self._context.partitions)

    def _is_home(self, key: bytes) -> bool:
        return self._home(key) == self.partition

    def _changelog_record(self, writer: bytes, session_id: str, value: bytes | None) -> Outgoing:
        return Outgoing(self._context.topics.changelog, state_key(writer, session_id), value, (), self.partition)
