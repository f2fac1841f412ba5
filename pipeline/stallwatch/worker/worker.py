"""The order in which a worker sends, saves and commits. `faust_app` tells it which partitions it owns.

1. A batch's alerts, dead letters and re-keyed events are acknowledged before the next batch is taken.
2. A checkpoint sends the summaries of the changed sessions, then their state, and then commits the offsets.
3. Only then does time pass, so a session is freed only when none of its events can come again.

A crash at any point repeats work from the last commit, and every repeat is harmless.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from stallwatch.detect import Detector, SessionState
from stallwatch.stream.producer import Sender
from stallwatch.stream.records import Outgoing, Record
from stallwatch.worker.shard import Context, Outputs, Shard

log = logging.getLogger(__name__)

# Bounds both a checkpoint's memory and how long it can keep an alert waiting.
_SESSIONS_PER_WRITE = 400
# An unpacked session takes about 25 KB. As many again may be waiting for the checkpoint that is under way.
_MAX_UNPACKED = 12_000
_SAMPLE_SECONDS = 1.0
# After an outage the agents need a moment to reconnect and send what they kept; that is not silence.
_OUTAGE_SECONDS = 5.0
_MAX_GRACE_SECONDS = 60.0
_WARN_EVERY_SECONDS = 10.0


class Group(Protocol):
    """The consumer group, by partition number of the events topic."""

    async def commit(self, offsets: Mapping[int, int]) -> bool:
        """False if the broker no longer counts us as the owner."""

    async def end_offsets(self, partitions: Iterable[int]) -> Mapping[int, int] | None:
        """None while the broker is away."""


class _Snapshot(NamedTuple):
    complete_before: int
    read_up_to: float
    changed: list[SessionState]
    freed: list[str]


class Worker:
    def __init__(self, context: Context, sender: Sender) -> None:
        self.context = context
        self.shards: dict[int, Shard] = {}
        self.counts: Counter[str] = Counter()
        self.lag_records = 0
        self.broker_heard_at = time.monotonic()
        self._sender = sender
        self._committed: dict[int, int] = {}
        self._ends: dict[int, tuple[float, int]] = {}
        self._grace_until = 0.0
        self._warned_at = 0.0
        self._failed = False
        # Held from changing any state until the outputs of that change are acknowledged.
        self._state_lock = asyncio.Lock()
        self._checkpoint_lock = asyncio.Lock()

    def assign(self, partitions: Iterable[int], *, uninterrupted: bool) -> None:
        """`uninterrupted` says that nobody else can have owned our partitions meanwhile, so their state is current."""
        kept = self.open_shards() if uninterrupted else {}
        self.shards = {number: kept.get(number) or Shard(number, self.context) for number in partitions}
        self._ends = {}

    def open(self, positions: Mapping[int, int]) -> None:
        """The changelog has been read; events follow from these offsets."""
        for number in self.shards.keys() - self.open_shards().keys():
            self.shards[number].open(positions[number])
            self._committed[number] = positions[number]
        log.info("ready: partitions %s, %d sessions", sorted(self.shards), self.session_count())

    def use_detector(self, detector: Detector) -> None:
        self.context.detector = detector
        for shard in self.shards.values():
            shard.tracker.detector = detector

    def open_shards(self) -> dict[int, Shard]:
        return {number: shard for number, shard in self.shards.items() if shard.is_open}

    def session_count(self) -> int:
        return sum(len(shard.tracker.sessions) for shard in self.shards.values())

    async def handle(self, batches: Mapping[int, Sequence[Record]], positions: Mapping[int, int]) -> None:
        """Take one fetch, which may be empty. `positions` are the consumer's after it."""
        shards = self.open_shards()
        async with self._state_lock, self._all_or_nothing():
            now, outputs = time.time(), Outputs()
            self.context.is_crowded = sum(shard.tracker.unsaved for shard in shards.values()) > _MAX_UNPACKED
            for number, shard in shards.items():
                records = batches.get(number, ())
                shard.take(records, now, outputs)
                shard.position = positions.get(number, shard.position)
                self._note_progress(shard)
                shard.release_overdue(now, outputs)
                self.counts["records"] += len(records)
            await self._deliver(outputs)

    async def checkpoint(self, group: Group) -> None:
        async with self._checkpoint_lock, self._all_or_nothing():
            shards = self.open_shards()
            # A worker that was frozen learns here, before it writes, that its partitions have gone to another.
            if not shards or not await group.commit({number: self._committed[number] for number in shards}):
                return
            async with self._state_lock:
                if self._failed:
                    return
                snapshots = {
                    number: _Snapshot(shard.complete_before(), shard.read_up_to(), *shard.take_changes())
                    for number, shard in shards.items()
                }
            for number, snapshot in snapshots.items():
                await self._save(shards[number], snapshot)
            offsets = {number: snapshot.complete_before for number, snapshot in snapshots.items()}
            if self._failed or (offsets.items() - self._committed.items() and not await group.commit(offsets)):
                return
            self._committed |= offsets
            self.counts["checkpoints"] += 1
            for number, snapshot in snapshots.items():
                await self._tick(shards[number], snapshot.read_up_to)

    async def follow_end_offsets(self, group: Group) -> None:
        """Keep learning where the partitions end. Having read that far proves that we are up to date as of then."""
        is_away = False
        while True:
            asked_at, shards = time.time(), self.open_shards()
            ends = await group.end_offsets(shards) if shards else {}
            if ends is None and not is_away:
                log.warning("Kafka is not answering; waiting for it")
            elif ends is not None:
                if is_away:
                    log.info("Kafka is back")
                self._note_ends(asked_at, ends)
            is_away = ends is None
            await asyncio.sleep(_SAMPLE_SECONDS)

    @asynccontextmanager
    async def _all_or_nothing(self) -> AsyncIterator[None]:
        """After a failure half way, memory is ahead of what was sent, so it must never be saved."""
        try:
            yield
        except BaseException:
            self._failed = True
            raise

    def _note_ends(self, asked_at: float, ends: Mapping[int, int]) -> None:
        now = time.monotonic()
        if (outage := now - self.broker_heard_at) > _OUTAGE_SECONDS:
            self._grace_until = now + min(outage, _MAX_GRACE_SECONDS)
        self.broker_heard_at = now
        shards = self.open_shards()
        self.lag_records = sum(max(end - shards[at].position, 0) for at, end in ends.items() if at in shards)
        for number, end in ends.items():
            self._ends.setdefault(number, (asked_at, end))

    def _note_progress(self, shard: Shard) -> None:
        if (sample := self._ends.get(shard.partition)) and shard.position >= sample[1]:
            shard.caught_up_at = self._ends.pop(shard.partition)[0]

    async def _save(self, shard: Shard, snapshot: _Snapshot) -> None:
        for start in range(0, len(snapshot.changed), _SESSIONS_PER_WRITE):
            states = snapshot.changed[start : start + _SESSIONS_PER_WRITE]
            # The lock holds off the next fetch. Without it, each write would wait while a whole fetch was detected.
            async with self._state_lock:
                if self._failed:
                    return
                await self._sender.deliver(shard.summaries(states))
                await self._write_changelog(shard, list(shard.state_writes(states, snapshot.complete_before)))
        await self._write_changelog(shard, list(shard.state_deletions(snapshot.freed)))

    async def _write_changelog(self, shard: Shard, records: list[Outgoing]) -> None:
        if records:
            shard.changelog_offset = (await self._sender.deliver(records))[-1].offset
            self.counts["state_bytes"] += sum(len(record.value or b"") for record in records)

    async def _tick(self, shard: Shard, read_up_to: float) -> None:
        now = time.monotonic()
        if now >= self._grace_until and now - self.broker_heard_at <= _OUTAGE_SECONDS:
            async with self._state_lock:
                shard.tick(read_up_to, outputs := Outputs())
                await self._deliver(outputs)

    async def _deliver(self, outputs: Outputs) -> None:
        await self._sender.deliver(outputs.records())
        rekeyed = len(outputs.rekeyed) + len(outputs.unnumbered)
        if rekeyed and not self.counts["rekeyed"]:
            log.warning("re-keying events; key each record by its session_id, with the murmur2 partitioner")
        self.counts.update(alerts=len(outputs.alerts), dead_letters=len(outputs.dead_letters), rekeyed=rekeyed)
        if outputs.last_fault and time.monotonic() - self._warned_at > _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            topic = self.context.topics.dead_letters
            log.warning("%s (%d dead letters so far, in %s)", outputs.last_fault, self.counts["dead_letters"], topic)
