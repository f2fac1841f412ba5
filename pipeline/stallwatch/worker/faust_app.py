"""The Faust app. All that depends on the internals of Faust or of its aiokafka consumer is here.

Faust assigns the events and changelog partitions together, and recovers the table whenever they move. Its path for
one record (a task, a queue, an ack) and for one table write each cost more than detection does, so this consumer
hands each fetch to the `Worker` whole, and the worker writes the table's changelog in checkpoints.

Fetching and seeking happen in one loop, `_BatchConsumer.getmany`, which seeks again after every rebalance and
whenever it drops a fetch. No record can therefore be skipped.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar, cast

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError, KafkaTimeoutError
from faust.app import base
from faust.stores import memory
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, Message

from stallwatch.config.kafka import KafkaConfig
from stallwatch.stream.consumers import new_consumer, session_options
from stallwatch.stream.records import Record
from stallwatch.worker.worker import Worker

T = TypeVar("T")

# About a tenth of a second of work, which is how long a checkpoint or a rebalance may have to wait its turn.
_MAX_FETCH_RECORDS = 1000
# Also the broker's: a fetch that waits on idle partitions holds up the busy ones, and Faust's own waits 1.5 s.
_FETCH_WAIT_SECONDS = 0.1
_ANSWER_SECONDS = 10.0
_POLL_SECONDS = 0.25
_NEVER_SECONDS = 1e9


class PartitionsChangedError(Exception):
    """The events topic no longer has the partitions that the stored state is laid out for."""


class _Phase(Enum):
    REBALANCING = auto()
    RECOVERING = auto()
    RUNNING = auto()


class DetectionApp(faust.App):
    """Runs a `Worker` in the workers' consumer group, and is that worker's `Group`. Opens no port."""

    class BootStrategy(base.BootStrategy):
        # Faust's producer is not idempotent, and a commit does not wait for its buffer; the worker has a `Sender`.
        enable_kafka_producer = False

    def __init__(self, config: KafkaConfig, worker: Worker, state_partitions: int) -> None:
        topics = worker.context.topics
        super().__init__(
            topics.worker_group,
            broker=[f"kafka://{address}" for address in config.addresses()],
            # Faust would read some 80 variables with no prefix, such as APP_VERSION, BROKER_URL and WEB_PORT.
            env={},
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,
            stream_wait_empty=False,
            # When one of its waits times out, Faust's recovery ends for good and says nothing. The client's own
            # time-outs raise instead.
            broker_request_timeout=_NEVER_SECONDS,
        )
        self.kafka_config, self.worker = config, worker
        self.phase = _Phase.REBALANCING
        # Rises with each change of phase, so that a fetch or seek begun before it is known to be stale.
        self.epoch = 0
        self._state_partitions = state_partitions
        self._generation: int | None = None
        self._is_leaving = False
        self.topics.add(self.topic(topics.events, acks=False))
        changelog = self.topic(topics.changelog, acks=False, key_serializer="raw", value_serializer="raw")
        self.tables.add(_SessionTable(self, name="sessions", changelog_topic=changelog, beacon=self.tables.beacon))
        self.on_partitions_revoked.connect(self._hand_over)

    @property
    def is_running(self) -> bool:
        return self.phase is _Phase.RUNNING

    async def run(self) -> None:
        """Run until cancelled, or raise what Faust crashed with."""
        starting = asyncio.ensure_future(self.start())
        while not self.crashed:
            if starting.done():
                starting.result()
            if self._has_client():
                # A crash stops the consumer's loop, and what is waiting there never ends.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.in_thread(_poll_group), _ANSWER_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)
        raise self.crash_reason or RuntimeError("Faust stopped")

    async def leave(self, *, save: bool) -> None:
        """Stop taking events, and leave the group so that the others take over at once."""
        self._is_leaving = True
        self.enter(_Phase.REBALANCING)
        if save:
            await self.worker.checkpoint(self)
        self.worker.assign((), uninterrupted=False)
        if self._has_client():
            await self.in_thread(lambda client: client.stop())

    async def commit(self, offsets: Mapping[int, int]) -> bool:  # type: ignore[override]
        by_partition = {self.events_partition(number): offset for number, offset in offsets.items()}
        try:
            await self.in_thread(lambda client: client.commit(by_partition))
        except KafkaError as error:
            if not is_passing(error):
                raise
            return False
        return True

    async def end_offsets(self, partitions: Iterable[int]) -> Mapping[int, int] | None:
        wanted = [self.events_partition(number) for number in partitions]
        try:
            ends = await asyncio.wait_for(self.in_thread(lambda client: client.end_offsets(wanted)), _ANSWER_SECONDS)
        except (KafkaError, TimeoutError):
            return None
        return {at.partition: end for at, end in ends.items()}

    @property
    def consumer_thread(self) -> driver.AIOKafkaConsumerThread:
        return cast(_BatchConsumer, self.consumer)._thread

    async def in_thread(self, call: Callable[[AIOKafkaConsumer], Coroutine[Any, Any, T]]) -> T:
        """Faust's own `call_thread` runs two calls at a time, so a waiting fetch could block a commit."""
        thread = self.consumer_thread
        try:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(call(thread._ensure_consumer()), thread.thread_loop)
            )
        except asyncio.CancelledError:
            # A thread that stops cancels its calls. That must not pass for an order to stop the worker.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise RuntimeError("Faust's consumer has stopped") from None
            raise

    def events_partition(self, number: int) -> TopicPartition:
        return TopicPartition(self.worker.context.topics.events, number)

    def enter(self, phase: _Phase) -> None:
        self.phase = _Phase.REBALANCING if self._is_leaving else phase
        self.epoch += 1

    def begin_recovery(self, assigned: set[TP], generation: int) -> None:
        topics = self.worker.context.topics
        # Faust pairs the two topics only if they have as many partitions; otherwise a new rebalance is on its way.
        paired = [
            at.partition
            for at in assigned
            if at.topic == topics.events and TP(topics.changelog, at.partition) in assigned
        ]
        self.worker.assign(paired, uninterrupted=self._generation == generation - 1)
        self._generation = generation
        for at in assigned:
            self.tables.recovery.revoke(at)  # type: ignore[attr-defined]
        self.enter(_Phase.RECOVERING)

    async def check_partitions(self) -> None:
        topic = self.worker.context.topics.events

        async def count(client: AIOKafkaConsumer) -> int:
            await client._client.force_metadata_update()
            return len(client.partitions_for_topic(topic) or ())

        known = self.worker.context.partitions
        if self._state_partitions != known or await self.in_thread(count) not in (0, known):
            raise PartitionsChangedError

    def _has_client(self) -> bool:
        return self.consumer_thread._consumer is not None and self.consumer_thread.thread_loop.is_running()

    async def _hand_over(self, *_: object, **__: object) -> None:
        self.enter(_Phase.REBALANCING)
        await self.worker.checkpoint(self)

    def _new_consumer(self) -> "_BatchConsumer":
        return _BatchConsumer(
            self.transport,
            callback=self.topics.on_message,
            on_partitions_revoked=self._on_partitions_revoked,
            on_partitions_assigned=self._on_partitions_assigned,
            beacon=self.beacon,
            loop=self.loop,
        )

    def _init_fixups(self) -> list[Any]:
        """Faust would otherwise set up Django wherever DJANGO_SETTINGS_MODULE is set."""
        return []

    def _create_directories(self) -> None:
        """Nothing is kept on disk, so a worker runs on a read-only file system."""


class _SessionTable(faust.Table):  # type: ignore[type-arg]
    def _new_store(self) -> "_ShardStore":
        return _ShardStore("memory://", self.app, self, table_name=self.name, loop=self.loop)


class _ShardStore(memory.Store):  # type: ignore[type-arg]
    """The table's data lives in the worker's shards, decoded, as a RocksDB store's lives in its files."""

    app: DetectionApp

    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], newly_assigned: set[TP], generation_id: int = 0
    ) -> None:
        self.app.begin_recovery(assigned, generation_id)

    def persisted_offset(self, tp: TP) -> int | None:
        """A partition that we keep through a rebalance is not read again."""
        shard = self.app.worker.open_shards().get(tp.partition)
        return shard.changelog_offset if shard else None

    def apply_changelog_batch(self, *_: object, **__: object) -> None:
        """Faust sees only the last record of each fetch, to track progress. The shards have had them all."""


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    app: DetectionApp

    def _create_worker_consumer(self, transport: object) -> AIOKafkaConsumer:
        config = self.app.kafka_config
        self._assignor = self.app.assignor
        return new_consumer(
            config,
            self.app.conf.id,
            partition_assignment_strategy=[self._assignor],
            fetch_max_wait_ms=int(_FETCH_WAIT_SECONDS * 1000),
            # Time for the checkpoint that a worker makes before it gives up its partitions.
            rebalance_timeout_ms=60_000,
            **session_options(config),
        )


class _BatchConsumer(driver.Consumer):
    app: DetectionApp
    _seeked_in_epoch: int | None = None

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def perform_seek(self) -> None:
        """Faust calls this once the table is recovered."""
        self.app.enter(_Phase.RUNNING)

    async def verify_all_partitions_active(self) -> None:
        """Faust's check for stalled agents would take our commits, which bypass its acks, for a stall."""

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, Message]]:  # noqa: ASYNC109
        app, epoch = self.app, self.app.epoch
        partitions = self._readable()
        try:
            if self.flow_active and self._seeked_in_epoch != epoch and (partitions or app.is_running):
                await (self._open_events(partitions) if app.is_running else self._rewind_changelog(partitions))
                self._seeked_in_epoch = epoch
            if not partitions or app.epoch != epoch:
                await asyncio.sleep(_FETCH_WAIT_SECONDS)
                return
            batches, positions = await app.in_thread(lambda client: _fetch(client, partitions))
        except KafkaError as error:
            if not is_passing(error):
                raise
            await asyncio.sleep(_FETCH_WAIT_SECONDS)
            return
        if app.epoch != epoch:
            return
        if app.is_running:
            await app.worker.handle({at.partition: records for at, records in batches.items()}, positions)
            return
        for at, records in batches.items():
            if (shard := app.worker.shards.get(at.partition)) and not shard.is_open:
                shard.restore(records)
        for at, records in batches.items():
            if app.epoch == epoch:
                yield TP(*at), self._to_message(TP(*at), records[-1])

    def _readable(self) -> list[TopicPartition]:
        app = self.app
        if not self.flow_active or app.phase is _Phase.REBALANCING:
            return []
        if app.is_running:
            return [app.events_partition(number) for number in app.worker.shards]
        return [TopicPartition(*at) for at in self._get_active_partitions() if self._is_changelog_tp(at)]

    async def _rewind_changelog(self, partitions: list[TopicPartition]) -> None:
        kept = self.app.worker.open_shards()
        if loading := [at for at in partitions if at.partition not in kept]:
            await self.app.in_thread(lambda client: client.seek_to_beginning(*loading))

    async def _open_events(self, partitions: list[TopicPartition]) -> None:
        app, epoch = self.app, self.app.epoch
        await app.check_partitions()
        kept = {number: shard.position for number, shard in app.worker.open_shards().items()}
        positions = await app.in_thread(lambda client: _seek(client, partitions, kept))
        if app.epoch == epoch:
            app.worker.open(positions)


async def _poll_group(client: AIOKafkaConsumer) -> None:
    """Do what aiokafka does only during a fetch, since a worker without partitions makes none.

    It raises a refusal to join, such as a missing permission, and shows that we are alive: a member that has not
    polled for five minutes leaves the group.
    """
    if client._coordinator is not None:
        with client._subscription.fetch_context():
            client._coordinator.check_errors()


async def _fetch(
    client: AIOKafkaConsumer, partitions: list[TopicPartition]
) -> tuple[dict[TopicPartition, list[Record]], dict[int, int]]:
    batches = await client.getmany(*partitions, timeout_ms=_FETCH_WAIT_SECONDS * 1000, max_records=_MAX_FETCH_RECORDS)
    # A position also counts transaction markers, which are never delivered.
    states = {at.partition: client._subscription.subscription.assignment.state_value(at) for at in partitions}
    return batches, {number: state.position for number, state in states.items() if state and state.has_valid_position}


async def _seek(client: AIOKafkaConsumer, partitions: list[TopicPartition], kept: Mapping[int, int]) -> dict[int, int]:
    offsets = {at: kept[at.partition] if at.partition in kept else await client.committed(at) for at in partitions}
    for at, offset in offsets.items():
        if offset is not None:
            client.seek(at, offset)
    if never_read := [at for at, offset in offsets.items() if offset is None]:
        await client.seek_to_beginning(*never_read)
    return {at.partition: await client.position(at) for at in partitions}


def is_passing(error: KafkaError) -> bool:
    """Whether it comes from a rebalance or an outage, and not from a refusal such as a missing permission."""
    return bool(error.retriable) or isinstance(error, CommitFailedError | IllegalStateError | KafkaTimeoutError)
