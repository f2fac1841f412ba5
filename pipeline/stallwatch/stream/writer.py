"""Sends records to Kafka and loses none: it waits for the broker, and fails loudly."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from kafka import KafkaProducer
from kafka.errors import KafkaError

from stallwatch.config.kafka import KafkaConfig
from stallwatch.events import DeadLetter, Event, Replay
from stallwatch.stream.connection import blocking_options, naming_the_broker
from stallwatch.stream.records import Outgoing, event_record, json_record
from stallwatch.stream.topics import Topics, ensure_topics

_MAX_UNACKNOWLEDGED_BYTES = 8 << 20
# Long enough to ride out a broker's restart.
_PATIENCE_SECONDS = 60


class KafkaWriter:
    """Leaving the `with` block means that the broker has everything. Any call may raise `UnreachableError`."""

    def __init__(self, config: KafkaConfig) -> None:
        ensure_topics(config)
        self._config = config
        self._topics = Topics(config)
        self._unacknowledged: deque[tuple[Any, int]] = deque()
        self._unacknowledged_bytes = 0
        with naming_the_broker(config):
            self._producer = KafkaProducer(**blocking_options(config), linger_ms=20, batch_size=1 << 18)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.flush()
        finally:
            with suppress(KafkaError):
                self._producer.close(timeout=0)

    def write_events(self, events: Iterable[Event], replay: Replay | None = None) -> None:
        self.write(event_record(self._topics.events, event, replay) for event in events)

    def write_dead_letters(self, letters: Iterable[DeadLetter]) -> None:
        self.write(json_record(self._topics.dead_letters, letter.place, letter) for letter in letters)

    def write(self, records: Iterable[Outgoing]) -> None:
        for topic, key, value, headers, partition in records:
            with naming_the_broker(self._config):
                sent = self._producer.send(topic, value, key, list(headers), partition)
            size = len(key) + len(value or b"")
            self._unacknowledged.append((sent, size))
            self._unacknowledged_bytes += size
            while self._unacknowledged_bytes > _MAX_UNACKNOWLEDGED_BYTES:
                self._await_oldest()

    def flush(self) -> None:
        while self._unacknowledged:
            self._await_oldest()

    def _await_oldest(self) -> None:
        sent, size = self._unacknowledged.popleft()
        self._unacknowledged_bytes -= size
        with naming_the_broker(self._config):
            sent.get(_PATIENCE_SECONDS)
