"""Hears the fleet's decisions (pause, resume, stop) inside an agent's process."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import closing

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaError

from stallwatch.config.kafka import KafkaConfig
from stallwatch.errors import StallwatchError
from stallwatch.events import Decision
from stallwatch.stream.connection import blocking_options, unreachable
from stallwatch.stream.records import Record, place_of, read_json
from stallwatch.stream.topics import Topics

log = logging.getLogger(__name__)

_MAX_SESSIONS = 50_000
_RETRY_SECONDS = 1.0


class ControlListener:
    """Follows the control topic from its start on a background thread. Never blocks its owner, and outlives outages.

    One is enough for all the sessions of a process; a forked child needs its own.
    `on_decision` is called on that thread, for every session's decisions, old ones included.
    """

    def __init__(self, config: KafkaConfig, on_decision: Callable[[Decision], None] | None = None) -> None:
        # Set once all the decisions made before the listener started have been read.
        self.caught_up = threading.Event()
        self._config = config
        self._options = blocking_options(config)
        self._on_decision = on_decision
        self._latest: OrderedDict[str, Decision] = OrderedDict()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="stallwatch-control", daemon=True).start()

    def latest(self, session_id: str) -> Decision | None:
        return self._latest.get(session_id)

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        warned = False
        while not self._closed.is_set():
            try:
                self._follow()
            except (KafkaError, OSError) as error:
                if not warned:
                    log.warning("%s; no pause or stop is heard meanwhile", unreachable(self._config, error))
                warned = True
            self._closed.wait(_RETRY_SECONDS)

    def _follow(self) -> None:
        topic = Topics(self._config).control
        consumer = KafkaConsumer(
            **self._options, auto_offset_reset="earliest", allow_auto_create_topics=False, enable_auto_commit=False
        )
        with closing(consumer):
            while not (numbers := consumer.partitions_for_topic(topic)):
                self.caught_up.set()
                if self._closed.wait(_RETRY_SECONDS):
                    return
            partitions = [TopicPartition(topic, number) for number in numbers]
            consumer.assign(partitions)
            ends = consumer.end_offsets(partitions)
            while not self._closed.is_set():
                if not self.caught_up.is_set() and all(consumer.position(at) >= end for at, end in ends.items()):
                    self.caught_up.set()
                for records in consumer.poll(timeout_ms=500).values():
                    for record in records:
                        self._hear(record)

    def _hear(self, record: Record) -> None:
        if record.value is None:  # The session was deleted.
            self._latest.pop((record.key or b"").decode(errors="replace"), None)
            return
        try:
            decision = read_json(record, Decision)
        except StallwatchError as error:
            log.warning("skipped %s: %s", place_of(record), error)
            return
        known = self.latest(decision.session_id)
        if known and (known.ts > decision.ts or known.decision_id == decision.decision_id):
            return
        self._latest[decision.session_id] = decision
        self._latest.move_to_end(decision.session_id)
        if len(self._latest) > _MAX_SESSIONS:
            self._latest.popitem(last=False)
        if self._on_decision:
            try:
                self._on_decision(decision)
            except Exception:  # One session's fault must not deafen the others.
                log.exception("could not apply a decision to the session %r", decision.session_id)
