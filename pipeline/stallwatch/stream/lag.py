"""How far a consumer group is behind a topic."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from stallwatch.config.kafka import KafkaConfig
from stallwatch.stream.connection import client_options, unreachable
from stallwatch.stream.consumers import close_consumer, partitions_of
from stallwatch.stream.topics import Topics

_MAX_SAMPLES = 1000


class Lag(NamedTuple):
    records: int
    # How long ago this probe first saw the oldest record that is still uncommitted. No other clock is trusted.
    seconds: float
    # All the records that the topic has ever had, which stands still when the fleet is quiet.
    total: int


class LagProbe:
    """Measures the workers on the events topic, unless told another topic and group. Call it every few seconds."""

    def __init__(self, config: KafkaConfig, topic: str | None = None, group: str | None = None) -> None:
        self._config = config
        self._topic = topic or Topics(config).events
        self._group = group or Topics(config).worker_group
        self._consumer: AIOKafkaConsumer | None = None
        self._samples: deque[tuple[float, dict[TopicPartition, int]]] = deque()

    async def measure(self) -> Lag:
        """Raises `UnreachableError`."""
        try:
            async with asyncio.timeout(self._config.connect_seconds):
                done, ends = await self._offsets()
        except (KafkaError, TimeoutError) as error:
            await self.close()
            raise unreachable(self._config, error) from error
        now = time.monotonic()
        if len(self._samples) >= _MAX_SAMPLES:
            self._samples = deque(list(self._samples)[::2])
        self._samples.append((now, ends))
        while self._samples and all(done.get(at, end) >= end for at, end in self._samples[0][1].items()):
            self._samples.popleft()
        records = sum(max(end - done[partition], 0) for partition, end in ends.items())
        return Lag(records, now - self._samples[0][0] if self._samples else 0.0, sum(ends.values()))

    async def close(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer:
            await close_consumer(consumer)

    async def _offsets(self) -> tuple[dict[TopicPartition, int], dict[TopicPartition, int]]:
        if self._consumer is None:
            self._consumer = AIOKafkaConsumer(
                **client_options(self._config), group_id=self._group, enable_auto_commit=False, metadata_max_age_ms=5000
            )
            await self._consumer.start()
        consumer = self._consumer
        partitions = await partitions_of(consumer, self._topic)
        if not partitions:
            return {}, {}
        starts = await consumer.beginning_offsets(partitions)
        done = {at: max(await consumer.committed(at) or 0, starts[at]) for at in partitions}
        return done, await consumer.end_offsets(partitions)
