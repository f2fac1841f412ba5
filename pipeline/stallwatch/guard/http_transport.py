"""Reports to `stallwatch serve` from a bounded queue, and long-polls it for orders, all in background threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from stallwatch.client import Client, ServerError, segment
from stallwatch.events import Decision, Event, encode_event

log = logging.getLogger("stallwatch.guard")

MAX_QUEUED_BYTES = 16 * 1024 * 1024
_MAX_BATCH_BYTES = 512 * 1024

# Lets a turn and its calls share a request.
_LINGER_SECONDS = 0.02
_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 5.0
_LONGEST_RETRY_AFTER_SECONDS = 60.0
_POLL_SECONDS = 10
_REQUEST_SECONDS = 15
# Short enough that an order is still obeyed within a second when the server has just come back.
_BETWEEN_POLLS_SECONDS = 0.5

# The request itself is at fault, so it would fail again. A wrong token or address can be mended meanwhile.
_REFUSED_FOR_GOOD = (400, 413, 415, 422)


def fetch_decision(client: Client, session_id: str, after: str | None = None, wait: int = 0) -> Decision | None:
    """The session's latest decision. With `wait`, the server holds its reply until there is one later than `after`."""
    reply = client.get(f"/v1/sessions/{segment(session_id)}/control", {"after": after, "wait": wait or None})
    try:
        decision: Decision | None = msgspec.convert(reply["decision"], Decision | None)
    except (msgspec.ValidationError, LookupError, TypeError):
        raise ServerError(f"{client.url} did not answer as stallwatch serve does", 200) from None
    return decision


def post_events(client: Client, lines: list[bytes]) -> int:
    """Returns how many the server refused for good. Raises if the same lines should be sent again later."""
    try:
        reply = client.request("POST", "/v1/events", b"\n".join(lines) + b"\n")
    except ServerError as error:
        if error.status not in _REFUSED_FOR_GOOD:
            raise
        return len(lines)
    accepted = reply.get("accepted") if isinstance(reply, dict) else None
    return len(lines) - accepted if isinstance(accepted, int) else 0


class HttpTransport:
    def __init__(self, url: str, token: str | None) -> None:
        self.dropped = 0
        self._client = Client(url, token, timeout=_REQUEST_SECONDS)
        # A line stays queued until the server has it.
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._sent = 0
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._sender: threading.Thread | None = None
        self._is_down = False

    def emit(self, event: Event) -> None:
        line = encode_event(event)
        with self._changed:
            if self._queued_bytes + len(line) > MAX_QUEUED_BYTES:
                self._drop(1, "the queue is full")
                return
            self._queue.append(line)
            self._queued_bytes += len(line)
            if self._sender is None:
                self._sender = _in_background("stallwatch-report", self._send_forever)
            if len(self._queue) == 1:
                self._changed.notify_all()

    def flush(self, timeout: float) -> bool:
        """Wait for what is queued now, whatever other sessions add. A server known to be down is not waited for."""
        with self._changed:
            goal = self._sent + len(self._queue)
            if self._queue and not self._is_down:
                self._hurry.set()
            self._changed.wait_for(lambda: self._sent >= goal or self._is_down, timeout)
            return self._sent >= goal

    def close(self, timeout: float) -> None:
        with self._changed:
            # One last try, even if the server was down a moment ago.
            self._hurry.set()
            self._changed.wait_for(lambda: not self._queue, timeout)
            if self._queue:
                log.warning("%d events did not reach %s before exit", len(self._queue), self._client.url)

    def watch(self, session_id: str, obey: Callable[[Decision], None]) -> Callable[[], None]:
        over = threading.Event()
        _in_background("stallwatch-control", lambda: self._poll(session_id, obey, over))
        return over.set

    def _send_forever(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
            if self._queued_bytes < _MAX_BATCH_BYTES:
                self._rest(_LINGER_SECONDS)
            batch = self._next_batch()
            try:
                refused = post_events(self._client, batch)
            except Exception as error:  # Whatever it is, this thread must live on.
                self._note_outage(error)
                self._rest(min(getattr(error, "retry_after", None) or delay, _LONGEST_RETRY_AFTER_SECONDS))
                delay = min(delay * 2, _LONGEST_RETRY_SECONDS)
            else:
                self._note_sent(batch, refused)
                delay = _FIRST_RETRY_SECONDS

    def _rest(self, seconds: float) -> None:
        self._hurry.wait(seconds)
        self._hurry.clear()

    def _next_batch(self) -> list[bytes]:
        batch, size = [], 0
        with self._changed:
            for line in self._queue:
                batch.append(line)
                if (size := size + len(line)) >= _MAX_BATCH_BYTES:
                    break
        return batch

    def _note_sent(self, batch: list[bytes], refused: int) -> None:
        with self._changed:
            for _ in batch:
                self._queued_bytes -= len(self._queue.popleft())
            self._sent += len(batch)
            if refused > 0:
                self._drop(refused, "the server refused them")
            self._is_down = False
            self._changed.notify_all()

    def _note_outage(self, error: Exception) -> None:
        with self._changed:
            if not self._is_down:
                log.warning("%s. Events are queued, and agents run on under their local rules", error)
            self._is_down = True
            self._changed.notify_all()

    def _drop(self, count: int, cause: str) -> None:
        if not self.dropped:
            log.warning("Dropping events for %s: %s. Guard.dropped_events counts them", self._client.url, cause)
        self.dropped += count

    def _poll(self, session_id: str, obey: Callable[[Decision], None], over: threading.Event) -> None:
        latest = None
        while not over.is_set():
            asked_at = time.monotonic()
            try:
                decision = fetch_decision(self._client, session_id, latest, _POLL_SECONDS)
            except Exception:
                # The sender logs the outage.
                decision = None
            if decision and decision.decision_id != latest:
                latest = decision.decision_id
                obey(decision)
            else:
                over.wait(asked_at + _BETWEEN_POLLS_SECONDS - time.monotonic())


def _in_background(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
