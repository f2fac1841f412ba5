"""Hears the fleet's orders for all of a process's sessions in two threads, and confirms them."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import suppress
from itertools import islice
from weakref import WeakMethod, WeakSet

from msgspec.structs import replace

from stallwatch.client import MAX_CONTROLLED_SESSIONS, Client, ControlRequest, SessionControl
from stallwatch.errors import StallwatchError
from stallwatch.events import Decision

_POLL_SECONDS = 10
# Short enough that an order is still obeyed within a second when the server has just come back.
_BETWEEN_REQUESTS_SECONDS = 0.25
_DECISIONS_KEPT = 8
_MAX_UNTOLD = 10_000


class Latch:
    """Opens once. Threads and coroutines can both wait for it, and a coroutine needs no thread to do so."""

    def __init__(self) -> None:
        self._future: futures.Future[None] = futures.Future()
        # A running future cannot be cancelled by a coroutine that gives up on it.
        self._future.set_running_or_notify_cancel()

    def open(self) -> None:
        with suppress(futures.InvalidStateError):
            self._future.set_result(None)

    def wait(self, seconds: float) -> bool:
        return self._future.done() or bool(futures.wait([self._future], seconds).done)

    async def await_open(self, seconds: float) -> bool:
        import asyncio

        if not self._future.done():
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(self._future), seconds)
        return self._future.done()


class Watch:
    """One session's orders. They are heard until `close`, or until nothing refers to this object."""

    def __init__(self, listener: "Listener", session_id: str, *, is_new: bool) -> None:
        self.session_id = session_id
        # The latest few, oldest first, so that a busy agent misses no resume's note.
        self.decisions: tuple[Decision, ...] = ()
        # What an earlier guard left with the server when it suspended the task.
        self.suspended: str | None = None
        self.is_learned = is_new
        # While the agent stands still, a pause or stop is true as soon as it arrives.
        self.is_halted = False
        # A time on the monotonic clock, and what the listener's thread calls then unless this is cleared.
        self.reminder: tuple[float, WeakMethod[Callable[[], None]]] | None = None
        self._listener = listener
        self._confirmed: str | None = None
        self._answered = Latch()
        if is_new:
            self._answered.open()

    @property
    def decision(self) -> Decision | None:
        """The order in force."""
        return decisions[-1] if (decisions := self.decisions) else None

    @property
    def is_confirmed(self) -> bool:
        """Whether the order in force has been confirmed, here or by an earlier process."""
        return (decision := self.decision) is not None and decision.decision_id == self._confirmed

    def learn(self) -> None:
        """Wait briefly for the session's state. Only the first call waits."""
        self._stop_waiting(self._answered.wait(self._listener.patience()))

    async def alearn(self) -> None:
        self._stop_waiting(await self._answered.await_open(self._listener.patience()))

    def confirm(self, decision: Decision) -> None:
        """Tell the fleet that the order has reached the agent."""
        if decision.decision_id != self._confirmed:
            self._confirmed = decision.decision_id
            self._listener.tell(confirmed={self.session_id: decision.decision_id})

    def keep(self, suspended: str | None) -> None:
        """Leave a suspended task's state with the server. None says that the task is over."""
        if suspended or self.suspended or not self.is_learned:
            self.suspended = suspended
            self._listener.tell(suspended={self.session_id: suspended})

    def close(self) -> None:
        self._listener.unwatch(self)

    def _stop_waiting(self, was_answered: bool) -> None:
        if not was_answered:
            self._listener.note_slowness()
        self._answered.open()

    def _hear(self, control: SessionControl, *, is_whole: bool) -> None:
        decision, known = control.decision, self.decision
        if decision and control.confirmed:
            self._confirmed = decision.decision_id
            if decision.action == "resume" and not self.is_learned:
                # An earlier guard has had these.
                decision = replace(decision, note=None, extra_budget=None)
        if decision is None:
            # The answer on joining leaves out an order that the long poll has brought already.
            self.decisions = self.decisions if is_whole else ()
        elif known is None or decision.ts > known.ts:
            self.decisions = (*self.decisions, decision)[-_DECISIONS_KEPT:]
            if self.is_halted and decision.action != "resume":
                self.confirm(decision)
        if is_whole and not self.is_learned:
            self.suspended, self.is_learned = control.suspended, True
            self._answered.open()


class Listener(ABC):
    """One thread waits for orders. The other says what cannot wait for that one to come back."""

    # How long a session's first verdict waits for its state.
    learn_seconds = 1.0
    # After such a wait has timed out, sessions start without waiting for this long, or until the fleet answers.
    no_waiting_seconds = 10.0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: WeakSet[Watch] = WeakSet()
        self._untold = ControlRequest()
        self._when_told: list[Latch] = []
        self._has_news = threading.Event()
        self._closed = threading.Event()
        self._is_started = False
        self._timed_out_at = -math.inf

    @abstractmethod
    def _listen(self) -> None:
        """Call `_hear` with each order, until closed."""

    @abstractmethod
    def _talk(self, news: ControlRequest) -> None:
        """Pass on the confirmations and suspended tasks, if there are any. Raise if that should be tried again."""

    def watch(self, session_id: str, *, is_new: bool = False) -> Watch:
        """Begin to hear a session's orders. One that `is_new` can have none yet, so nothing waits to learn them."""
        watch = Watch(self, session_id, is_new=is_new)
        with self._lock:
            self._watches.add(watch)
            if not self._is_started:
                self._is_started = True
                in_background("stallwatch-control", self._listen)
                in_background("stallwatch-confirm", self._talk_until_closed)
        if not is_new:
            self._has_news.set()
        return watch

    def unwatch(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)

    def tell(self, confirmed: Mapping[str, str] = {}, suspended: Mapping[str, str | None] = {}) -> None:
        with self._lock:
            # Only a long outage fills it.
            if len(self._untold.confirmed) + len(self._untold.suspended) < _MAX_UNTOLD:
                self._untold.confirmed.update(confirmed)
                self._untold.suspended.update(suspended)
        self._has_news.set()

    def told(self, *, everything: bool = False) -> Latch:
        """Opens after an attempt to pass on the suspended tasks, or with `everything` the confirmations too."""
        latch = Latch()
        with self._lock:
            if self._untold.suspended or (everything and self._untold.confirmed):
                self._when_told.append(latch)
                self._has_news.set()
            else:
                latch.open()
        return latch

    def patience(self) -> float:
        return self.learn_seconds if time.monotonic() - self._timed_out_at >= self.no_waiting_seconds else 0.0

    def note_slowness(self) -> None:
        if self.patience():
            self._timed_out_at = time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()

    def _watched(self) -> list[Watch]:
        with self._lock:
            return list(self._watches)

    def _hear(self, controls: Mapping[str, SessionControl]) -> None:
        for watch in self._watched():
            if control := controls.get(watch.session_id):
                watch._hear(control, is_whole=False)

    def _answer(self, watches: Iterable[Watch], controls: Mapping[str, SessionControl]) -> None:
        """Give sessions that have just joined all that is known of them."""
        self._timed_out_at = -math.inf
        for watch in watches:
            watch._hear(controls.get(watch.session_id) or SessionControl(), is_whole=True)

    def _release_learners(self) -> None:
        for watch in self._watched():
            watch._answered.open()

    def _remind(self) -> None:
        for watch in self._watched():
            if (reminder := watch.reminder) and reminder[0] <= time.monotonic() and (method := reminder[1]()):
                method()

    def _talk_until_closed(self) -> None:
        while not self._closed.is_set():
            self._has_news.clear()
            self._remind()
            with self._lock:
                untold, waiting, self._when_told = self._untold, self._when_told, []
                news = ControlRequest(confirmed=dict(untold.confirmed), suspended=dict(untold.suspended))
            try:
                self._talk(news)
            except StallwatchError:  # The thread that sends events logs the outage.
                self._release_learners()
            else:
                with self._lock:
                    untold.confirmed = dict(untold.confirmed.items() - news.confirmed.items())
                    untold.suspended = dict(untold.suspended.items() - news.suspended.items())
            for latch in waiting:
                latch.open()
            self._has_news.wait(_BETWEEN_REQUESTS_SECONDS)


class HttpListener(Listener):
    """One long poll names every session. Those that have joined since it began are asked about until it ends."""

    def __init__(self, new_client: Callable[[], Client]) -> None:
        super().__init__()
        self._poller, self._asker = new_client(), new_client()
        self._polled: frozenset[str] = frozenset()

    def _listen(self) -> None:
        while not self._closed.is_set():
            again_at = time.monotonic() + _BETWEEN_REQUESTS_SECONDS
            if sessions := _known_decisions(self._watched()):
                self._polled = frozenset(sessions)
                try:
                    self._hear(self._poller.exchange_control(ControlRequest(sessions=sessions, wait=_POLL_SECONDS)))
                except StallwatchError as error:
                    again_at += min(getattr(error, "retry_after", None) or 0, _POLL_SECONDS)
            self._closed.wait(again_at - time.monotonic())
        self._poller.close()

    def _talk(self, news: ControlRequest) -> None:
        watches = [watch for watch in self._watched() if not watch.is_learned or watch.session_id not in self._polled]
        for start in range(0, max(len(watches), bool(news.confirmed or news.suspended)), MAX_CONTROLLED_SESSIONS):
            some = watches[start : start + MAX_CONTROLLED_SESSIONS]
            joining = [watch for watch in some if not watch.is_learned]
            news.sessions, news.joining = _known_decisions(some), [watch.session_id for watch in joining]
            heard = self._asker.exchange_control(news)
            self._answer(joining, heard)
            # An answer on joining can lack an order that is known, which in any other answer withdraws it.
            self._hear({session_id: heard[session_id] for session_id in heard.keys() - news.joining})


def _known_decisions(watches: Iterable[Watch]) -> dict[str, str | None]:
    known: dict[str, str | None] = {}
    for watch in watches:
        latest = decision.decision_id if (decision := watch.decision) else None
        # Where two guards on one id differ, asking as if neither knew anything brings both up to date.
        known[watch.session_id] = latest if known.get(watch.session_id, latest) == latest else None
    return dict(islice(known.items(), MAX_CONTROLLED_SESSIONS))


def in_background(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread
