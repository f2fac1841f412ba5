"""An asynchronous producer that keeps order, repeats nothing on a retry, and outlasts an outage."""

import asyncio
from collections.abc import Iterable
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaTimeoutError

from stallwatch.config.kafka import KafkaConfig
from stallwatch.stream.connection import client_options
from stallwatch.stream.records import Outgoing


class Sender:
    """Memory is bounded: the client holds one batch per partition, and `send` waits for room."""

    def __init__(self, config: KafkaConfig) -> None:
        self._producer = AIOKafkaProducer(
            **client_options(config), enable_idempotence=True, max_batch_size=1 << 19, metadata_max_age_ms=30_000
        )

    async def start(self) -> None:
        await self._producer.start()

    async def stop(self) -> None:
        await self._producer.stop()

    async def send(self, records: Iterable[Outgoing]) -> list["asyncio.Future[Any]"]:
        """Hand records to the client. Each future is done once all replicas in sync have its record."""
        return [await self._send(record) for record in records]

    async def deliver(self, records: Iterable[Outgoing]) -> list[Any]:
        """Send, and wait for the broker's receipts."""
        return [await receipt for receipt in await self.send(records)]

    async def _send(self, record: Outgoing) -> "asyncio.Future[Any]":
        topic, key, value, headers, partition = record
        while True:
            try:
                receipt: asyncio.Future[Any] = await self._producer.send(
                    topic, value, key, partition, headers=list(headers)
                )
            except KafkaTimeoutError:
                continue  # There was no room because the broker is away; the record was not taken.
            return receipt
