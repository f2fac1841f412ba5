"""Reports to the events topic, and hands each session the orders that come on the control topic."""

import threading
from collections.abc import Callable

from stallwatch.config.kafka import KafkaConfig
from stallwatch.events import Decision, Event
from stallwatch.stream.control import ControlListener
from stallwatch.stream.emitter import KafkaEmitter


class KafkaTransport:
    def __init__(self, config: KafkaConfig) -> None:
        self._config = config
        self._emitter = KafkaEmitter(config)
        self._listener: ControlListener | None = None
        self._watchers: dict[str, Callable[[Decision], None]] = {}
        # Reentrant, because garbage collection can end a watch at any moment.
        self._lock = threading.RLock()

    @property
    def dropped(self) -> int:
        return self._emitter.dropped

    def emit(self, event: Event) -> None:
        self._emitter.emit(event)

    def flush(self, timeout: float) -> bool:
        return self._emitter.flush(timeout)

    def close(self, timeout: float) -> None:
        self._emitter.close(timeout)
        if self._listener:
            self._listener.close()

    def watch(self, session_id: str, obey: Callable[[Decision], None]) -> Callable[[], None]:
        def unwatch() -> None:
            with self._lock:
                if self._watchers.get(session_id) is obey:
                    del self._watchers[session_id]

        with self._lock:
            self._watchers[session_id] = obey
            listener = self._listener = self._listener or ControlListener(self._config, self._hear)
        if decision := listener.latest(session_id):
            obey(decision)
        return unwatch

    def _hear(self, decision: Decision) -> None:
        if obey := self._watchers.get(decision.session_id):
            obey(decision)
