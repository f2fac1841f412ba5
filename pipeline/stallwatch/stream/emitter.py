"""Sends an agent's events to Kafka without ever making the agent wait or fail."""

import atexit
import functools
import logging
import os
import threading
from collections import deque
from contextlib import suppress

from kafka import KafkaProducer
from kafka.errors import AuthorizationError, KafkaError, KafkaTimeoutError, PolicyViolationError

from stallwatch.config.kafka import KafkaConfig
from stallwatch.events import Event
from stallwatch.stream.connection import blocking_options, unreachable
from stallwatch.stream.records import Outgoing, event_record
from stallwatch.stream.topics import Topics, ensure_events_topic

log = logging.getLogger(__name__)

# kafka-python's own buffer has no limit, so only this much is handed to it before the broker has answered.
_MAX_UNACKNOWLEDGED_BYTES = 2 << 20
_OVERHEAD_BYTES = 200
_RETRY_SECONDS = 1.0
_EXIT_SECONDS = 5.0
_NEVER_MS = 2**31 - 1


class KafkaEmitter:
    """Queues events for a background thread. While the broker is away they wait; past `max_bytes` the oldest go.

    Safe to share between threads, and across `fork`. What is queued at exit gets five seconds to leave.
    """

    def __init__(self, config: KafkaConfig, *, max_bytes: int = 32 << 20) -> None:
        self._config = config
        self._options = blocking_options(config)
        self._topic = Topics(config).events
        self._max_bytes = max_bytes
        self._closed = False
        self._start_afresh()
        atexit.register(self.close)

    def _start_afresh(self) -> None:
        self.dropped = 0
        self._changed = threading.Condition()
        self._queue: deque[Outgoing] = deque()
        self._queued_bytes = 0
        self._unacknowledged_bytes = 0
        self._is_started = False
        self._pid = os.getpid()

    def emit(self, event: Event) -> None:
        record = event_record(self._topic, event)
        self._notice_fork()
        with self._changed:
            if self._closed:
                self._drop("the emitter is closed")
                return
            self._queue.append(record)
            self._queued_bytes += _size(record)
            while self._queued_bytes > self._max_bytes:
                self._queued_bytes -= _size(self._queue.popleft())
                self._drop("the queue is full")
            if not self._is_started:
                threading.Thread(target=self._run, name="stallwatch-emitter", daemon=True).start()
                self._is_started = True
            self._changed.notify_all()

    def flush(self, timeout: float = _EXIT_SECONDS) -> bool:
        """Wait until the broker has all that is queued. False if the time ran out first."""
        self._notice_fork()
        with self._changed:
            return self._changed.wait_for(lambda: not (self._queue or self._unacknowledged_bytes), timeout)

    def close(self, timeout: float = _EXIT_SECONDS) -> None:
        if not self._closed and not self.flush(timeout):
            log.warning("some events were not sent: %s", unreachable(self._config))
        atexit.unregister(self.close)
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _notice_fork(self) -> None:
        # The child has no thread, and an inherited producer delivers nothing. The queue is the parent's to send.
        if self._pid != os.getpid():
            self._start_afresh()

    def _run(self) -> None:
        producer = self._connect()
        if producer is None:
            return
        while record := self._take():
            self._send(producer, record)
        with suppress(KafkaError):
            producer.close(timeout=0)

    def _connect(self) -> KafkaProducer | None:
        warned = False
        while not self._closed:
            try:
                with suppress(AuthorizationError, PolicyViolationError):  # An agent may only be allowed to write.
                    ensure_events_topic(self._config)
                return KafkaProducer(**self._options, linger_ms=5, batch_size=1 << 17, delivery_timeout_ms=_NEVER_MS)
            except (KafkaError, OSError) as error:
                if not (warned or self._closed):
                    log.warning("%s; events wait in memory", unreachable(self._config, error))
                warned = True
            with self._changed:
                self._changed.wait_for(lambda: self._closed, _RETRY_SECONDS)
        return None

    def _take(self) -> Outgoing | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or (self._queue and self._unacknowledged_bytes < _MAX_UNACKNOWLEDGED_BYTES)
            )
            if self._closed:
                return None
            record = self._queue.popleft()
            self._queued_bytes -= _size(record)
            self._unacknowledged_bytes += _size(record)
            return record

    def _send(self, producer: KafkaProducer, record: Outgoing) -> None:
        settle = functools.partial(self._settle, _size(record))
        while not self._closed:
            try:
                producer.send(record.topic, key=record.key, value=record.value).add_both(settle)
            except KafkaTimeoutError:
                continue  # The broker went away before it told us the topic's partitions.
            except KafkaError as error:
                settle(error)
            return

    def _settle(self, size: int, outcome: object) -> None:
        with self._changed:
            self._unacknowledged_bytes -= size
            if isinstance(outcome, BaseException):
                self._drop(str(outcome))
            self._changed.notify_all()

    def _drop(self, reason: str) -> None:
        self.dropped += 1
        if self.dropped == 1:
            log.warning("dropping events for Kafka at %s: %s (logged once)", self._config.servers, reason)


def _size(record: Outgoing) -> int:
    return len(record.value or b"") + _OVERHEAD_BYTES
