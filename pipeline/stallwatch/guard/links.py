"""A process's connections to the fleet. Sessions share them, a forked child makes its own, and exit flushes them."""

import atexit
import math
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from stallwatch.config import Config
from stallwatch.config.kafka import KafkaConfig
from stallwatch.errors import ConfigError
from stallwatch.events import Decision, Event

FLUSH_SECONDS = 2.0

# After a flush has timed out, sessions end without waiting for this long. Their events stay queued.
_NO_WAITING_SECONDS = 30.0


class Transport(Protocol):
    """None of these raises, and only `flush` and `close` wait."""

    @property
    def dropped(self) -> int: ...
    def emit(self, event: Event) -> None: ...
    def flush(self, timeout: float) -> bool: ...
    def close(self, timeout: float) -> None: ...
    def watch(self, session_id: str, obey: Callable[[Decision], None]) -> Callable[[], None]:
        """Pass the session's orders to `obey`, until the function returned is called."""


class Address(NamedTuple):
    url: str | None = None
    token: str | None = None
    kafka: KafkaConfig | None = None


class Link:
    def __init__(self, address: Address) -> None:
        self.transport = _connect(address)
        self._timed_out_at = -math.inf

    def flush_if_healthy(self) -> None:
        if time.monotonic() - self._timed_out_at > _NO_WAITING_SECONDS and not self.transport.flush(FLUSH_SECONDS):
            self._timed_out_at = time.monotonic()


_links: dict[str, Link] = {}


def ingest_token(config: Config, given: str | None = None) -> str | None:
    tokens = [given] if given else config.server.tokens("ingest") or os.environ.get("STALLWATCH_TOKEN", "").split()
    token = tokens[0].strip() if tokens else None
    if token and not (token.isascii() and token.isprintable()):
        raise ConfigError("the token has characters that an HTTP header cannot carry")
    return token


def link_to(address: Address) -> Link:
    key = repr(address)
    if key not in _links:
        # Threads that race here agree on one link; the loser's has started nothing yet.
        _links.setdefault(key, Link(address))
        _flush_at_exit()
    return _links[key]


def _connect(address: Address) -> Transport:
    # Imported here, so that an agent pays only for the transport that it uses.
    if address.kafka:
        from stallwatch.guard.kafka_transport import KafkaTransport

        return KafkaTransport(address.kafka)
    from stallwatch.guard.http_transport import HttpTransport

    return HttpTransport(address.url or "", address.token)


def _flush_all() -> None:
    give_up_at = time.monotonic() + FLUSH_SECONDS
    while _links:
        _links.popitem()[1].transport.close(max(give_up_at - time.monotonic(), 0))


def _flush_at_exit() -> None:
    # Registered last, so that it runs before the Kafka emitter's own hook and one bound covers all the links.
    atexit.unregister(_flush_all)
    atexit.register(_flush_all)
    # A `multiprocessing` worker leaves without running `atexit`, but it runs these finalizers.
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _flush_all, exitpriority=0)


if hasattr(os, "register_at_fork"):
    # Their threads are gone in the child, and what they have queued is the parent's to send.
    os.register_at_fork(after_in_child=_links.clear)
