"""The embedded pipeline: events go from HTTP to the store, and then straight into the core.

The order of writes is events, the router, alerts, summaries. So once a summary is stored, every alert of the
events that it counts has been routed. After a crash only the later events need their alerts raised again.
"""

import asyncio
import heapq
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import structs

from stallwatch.detect import (
    Detector,
    LiveBaselines,
    Received,
    Rerun,
    SessionState,
    SessionTracker,
    decode_state,
    encode_state,
    numbering,
)
from stallwatch.detect.baselines import feeds_baseline
from stallwatch.errors import OverloadedError, StallwatchError
from stallwatch.events import Baseline, DeadLetter, Decision, Event, Replay, SessionEnd, SessionSummary, encode_event
from stallwatch.events.privacy import Redactor
from stallwatch.group_commit import GroupCommit
from stallwatch.metrics import baselines
from stallwatch.retries import aretry
from stallwatch.serve.pipeline import Backends, Job
from stallwatch.serve.review import ReplayReview
from stallwatch.stream.records import Raised

log = logging.getLogger("stallwatch")

# A few seconds of work. Beyond this we answer 429, and senders keep their events until we have caught up.
MAX_WAITING_EVENTS = 50_000
MAX_SESSIONS_IN_MEMORY = 200_000

_TICK_SECONDS = 1.0
# Each insert makes a part that ClickHouse must merge, so a busy server spaces them out.
_GATHER_SECONDS = 0.05
_EVENTS_BETWEEN_PAUSES = 200
# An upload for a session that awaits recovery waits for the step under way, so steps are sized to be this short.
_RECOVERY_STEP_SECONDS = 0.5
_MAX_SESSIONS_PER_RECOVERY_STEP = 200
# A conversation goes on after each of its ends. Its state is kept encoded, so that it need not be rebuilt each time.
_ENDED_STATES_BYTES = 64 << 20
# An agent whose upload we refused must not be timed out as silent before it has had time to try again.
_GRACE_AFTER_REFUSAL_SECONDS = 60.0


class FirstBaselines:
    """Notices the session that gives a task type enough history, so that its first baseline is computed at once."""

    def __init__(self, min_sessions: int) -> None:
        self.min_sessions = min_sessions
        self._in_baseline: dict[str, int] = {}
        self._since_refresh: Counter[str] = Counter()
        self._maybe_missed: Counter[str] = Counter()

    def refreshed(self, baselines: Iterable[Baseline], *, all_were_stored: bool) -> None:
        """Unless all summaries were stored first, the latest may be missing. Counting them twice costs one query."""
        self._in_baseline = {baseline.task_type: baseline.sessions for baseline in baselines}
        self._maybe_missed = Counter() if all_were_stored else self._since_refresh
        self._since_refresh = Counter()

    def is_due_after(self, ended: SessionSummary) -> bool:
        name = ended.task_type
        known = self._in_baseline.get(name, 0)
        if known >= self.min_sessions or not feeds_baseline(ended):
            return False
        self._since_refresh[name] += 1
        return known + self._maybe_missed[name] + self._since_refresh[name] >= self.min_sessions


class _Upload(NamedTuple):
    events: Sequence[Event]
    dead_letters: Sequence[DeadLetter]
    replay: Replay | None
    arrived_at: float


class EmbeddedPipeline:
    def __init__(self, backends: Backends, review: ReplayReview, redactor: Redactor) -> None:
        self._backends = backends
        self._redactor = redactor
        self._review = review
        self._tracker = SessionTracker(Detector(backends.config.detection, LiveBaselines()))
        self._first_baselines = FirstBaselines(backends.config.detection.baseline_min_sessions)
        # Held for every use of the tracker, so that the store has events in the order that detection saw them.
        self._lock = asyncio.Lock()
        self._uploads = GroupCommit[_Upload, None](self._commit, gather_seconds=_GATHER_SECONDS, lock=self._lock)
        self._unrouted: list[Raised] = []
        self._unsaved: dict[str, SessionState] = {}
        self._ended = LRUCache[str, bytes](_ENDED_STATES_BYTES, getsizeof=len)
        # Recovery rebuilds sessions without the lock. One that is used meanwhile leaves this set, and is not replaced.
        self._unrecovered: set[str] = set()
        self._recovering = asyncio.Lock()
        self._is_listed = asyncio.Event()
        self._is_listed.set()
        self._refused_at = 0.0
        # When the oldest upload came that detection has not seen, whether it waits here or was refused.
        self._behind_since: float | None = None

    def jobs(self) -> list[Job]:
        return [self.recover(), self._tick_regularly(), self._watch_lag()]

    def leader_jobs(self) -> list[Job]:
        return [self._backends.follow_decisions(self._apply)]

    def use_detector(self, detector: Detector) -> None:
        detector.baselines = self._tracker.detector.baselines
        self._tracker.detector = detector
        self._first_baselines.min_sessions = detector.config.baseline_min_sessions

    async def accept(
        self, events: Sequence[Event], dead_letters: Sequence[DeadLetter] = (), replay: Replay | None = None
    ) -> None:
        now = self._backends.clock()
        if sum(len(upload.events) for upload in self._uploads.waiting) >= MAX_WAITING_EVENTS:
            self._refused_at = now
            raise OverloadedError(f"{MAX_WAITING_EVENTS:,} events are waiting already; try again shortly")
        self._behind_since = self._behind_since or now
        try:
            await self._recover_for(events)
            await self._uploads.submit(_Upload(events, dead_letters, replay, now))
        except StallwatchError:
            self._refused_at = self._backends.clock()
            raise

    async def flush(self) -> None:
        async with self._lock:
            await self._save()

    async def end_replay(self) -> None:
        async with self._lock:
            await self._save()
            await self._refresh_baselines()
        await self._review.run()

    async def use_baselines(self, baselines: Sequence[Baseline]) -> None:
        self._tracker.detector.baselines = LiveBaselines(baselines)
        self._first_baselines.refreshed(baselines, all_were_stored=False)

    async def delete_session(self, session_id: str) -> bool:
        async with self._lock:
            await self._save()
            self._tracker.forget(session_id)
            self._ended.pop(session_id, None)
            self._unrecovered.discard(session_id)
            return await self._backends.delete_session(session_id)

    def is_store_behind(self) -> bool:
        return False

    def notices_events(self) -> bool:
        return True

    def is_idle_since(self, moment: float, seconds: float) -> bool:
        return self._backends.clock() - moment >= seconds

    async def tick(self) -> None:
        now = self._backends.clock()
        async with self._lock:
            read_up_to = self._oldest_waiting() or now
            if now - self._refused_at >= _GRACE_AFTER_REFUSAL_SECONDS:
                self._unrouted += [Raised(alert) for alert in self._tracker.tick(read_up_to)]
            await self._save()

    async def _commit(self, uploads: list[_Upload]) -> list[None]:
        backends = self._backends
        await self._restore({event.session_id for upload in uploads for event in upload.events})
        uploads = await asyncio.to_thread(self._redacted, uploads)
        received = self._numbered(uploads)
        letters = [letter for upload in uploads for letter in upload.dead_letters]
        if letters:
            await backends.write(backends.store.insert_dead_letters, letters)
        if received:
            await backends.write(backends.store.insert_received, received)
        backends.monitor.count(len(received), len(letters))
        if live := [upload.arrived_at for upload in uploads if upload.events and not upload.replay]:
            backends.monitor.heard(max(live))
        failed = await self._detect(received)
        # The events are stored, so the upload has succeeded. If routing fails, the next tick tries it again.
        with suppress(StallwatchError):
            await self._route()
            if failed:
                backends.monitor.count(0, len(failed))
                await backends.write(backends.store.insert_dead_letters, failed)
        self._behind_since = self._oldest_waiting()
        return [None] * len(uploads)

    def _redacted(self, uploads: list[_Upload]) -> list[_Upload]:
        redact = self._redactor
        return [
            each._replace(events=redact.events(each.events), dead_letters=redact.dead_letters(each.dead_letters))
            for each in uploads
        ]

    def _oldest_waiting(self) -> float | None:
        return next((upload.arrived_at for upload in self._uploads.waiting), None)

    def _numbered(self, uploads: list[_Upload]) -> list[Received]:
        """Settle `seq` and `ts` as the core will, since events are stored first, and put each session in order."""
        received = []
        is_in_order = True
        drafts: dict[str, SessionState] = {}
        for events, _, replay, arrived_at in uploads:
            for event in events:
                if (draft := drafts.get(event.session_id)) is None:
                    state = self._tracker.sessions.get(event.session_id) or SessionState(session_id=event.session_id)
                    draft = drafts[event.session_id] = structs.replace(state, seen=list(state.seen))
                last_seq = draft.last_seq
                if admitted := numbering.admit(draft, event, arrived_at):
                    seq, ts = admitted
                    is_in_order &= seq > last_seq
                    draft.started_at = min(draft.started_at, ts) if last_seq >= 0 else ts
                    draft.last_event_at = max(draft.last_event_at, ts)
                received.append(Received(event, arrived_at, replay))
        if not is_in_order:
            received.sort(key=lambda each: (each.event.session_id, each.event.seq))
        return received

    async def _detect(self, received: list[Received]) -> list[DeadLetter]:
        """An event on which a detector fails becomes a dead letter, so that it cannot stop the others."""
        failed = []
        for index, (event, arrived_at, replay) in enumerate(received, 1):
            try:
                for alert in self._tracker.observe(event, arrived_at, replay):
                    self._unrouted.append(Raised(alert, replay))
            except Exception as error:
                place, reason = f"{event.session_id}#{event.seq}", f"detection failed: {error!r}"
                failed.append(DeadLetter(place=place, reason=reason, record=encode_event(event).decode()))
            if isinstance(event, SessionEnd) and not replay:
                await self._note_ended(self._tracker.sessions[event.session_id])
            if index % _EVENTS_BETWEEN_PAUSES == 0:
                await asyncio.sleep(0)
        return failed

    async def _note_ended(self, ended: SessionState) -> None:
        if self._first_baselines.is_due_after(ended.summary()):
            with suppress(StallwatchError):  # The schedule refreshes them too.
                await self._refresh_baselines()

    async def _refresh_baselines(self) -> None:
        """Stores summaries but frees no session, since the batch being detected may hold more of its events."""
        backends = self._backends
        await self._store_changes()
        latest = await backends.read(baselines, backends.store, backends.config, backends.clock())
        self._tracker.detector.baselines = LiveBaselines(latest)
        self._first_baselines.refreshed(latest, all_were_stored=True)

    async def _restore(self, session_ids: Iterable[str]) -> None:
        absent = []
        for session_id in session_ids:
            if encoded := self._ended.pop(session_id, None):
                # Saving it again puts it back, even if all that comes is a copy.
                self._tracker.sessions[session_id] = self._unsaved[session_id] = decode_state(encoded)
            elif session_id not in self._tracker.sessions:
                absent.append(session_id)
        self._install(await self._rebuild(absent))
        self._unrecovered.difference_update(absent)

    async def _rebuild(self, session_ids: list[str]) -> list["Rebuilt"]:
        backends = self._backends
        return await backends.read(rebuild, backends, self._tracker.detector, session_ids) if session_ids else []

    def _install(self, rebuilt: Iterable["Rebuilt"]) -> None:
        for state, raised, is_ahead in rebuilt:
            self._tracker.sessions[state.session_id] = state
            self._unrouted += raised
            if is_ahead or not state.is_open:
                self._unsaved[state.session_id] = state

    async def _route(self) -> None:
        await self._backends.route_and_store(self._unrouted)
        self._unrouted = []

    async def _save(self) -> None:
        self._make_room(await self._store_changes())

    async def _store_changes(self) -> Iterable[SessionState]:
        await self._route()
        self._unsaved |= {state.session_id: state for state in self._tracker.take_changes().changed}
        if summaries := [state.summary() for state in self._unsaved.values()]:
            await self._backends.tell_router(summaries)
            await self._backends.store_sessions(summaries)
        saved, self._unsaved = self._unsaved, {}
        return saved.values()

    def _make_room(self, just_saved: Iterable[SessionState]) -> None:
        """Call only when all is saved. A session that leaves memory is rebuilt when it next speaks."""
        sessions = self._tracker.sessions
        for state in just_saved:
            if not state.is_open and state.session_id in sessions:
                del sessions[state.session_id]
                self._ended[state.session_id] = encode_state(state)
        if len(sessions) > MAX_SESSIONS_IN_MEMORY:
            surplus = len(sessions) - MAX_SESSIONS_IN_MEMORY * 9 // 10
            log.warning(
                "over %d sessions are open, so the %d quietest are set aside and cannot time out; use --kafka",
                *(MAX_SESSIONS_IN_MEMORY, surplus),
            )
            for state in heapq.nsmallest(surplus, sessions.values(), key=lambda state: state.last_heard_at):
                del sessions[state.session_id]
        self._backends.monitor.current.sessions_tracked = len(sessions)

    async def recover(self) -> None:
        """Rebuild the open sessions, while new events are served."""
        session_ids = await aretry(self._list_unrecovered)
        done, step = 0, 1
        while some := session_ids[done : done + step]:
            began = time.monotonic()
            await aretry(self._recover_some, set(some))
            is_quick = time.monotonic() - began < _RECOVERY_STEP_SECONDS
            done, step = done + step, min(step * 2, _MAX_SESSIONS_PER_RECOVERY_STEP) if is_quick else max(step // 2, 1)
        if session_ids:
            log.info("rebuilt %d sessions from the store", len(session_ids))

    async def _list_unrecovered(self) -> list[str]:
        self._is_listed.clear()
        try:
            async with self._lock:
                session_ids = await self._backends.read(self._backends.store.open_sessions)
                self._unrecovered = set(session_ids).difference(self._tracker.sessions, self._ended)
        finally:
            self._is_listed.set()
        return session_ids

    async def _recover_for(self, events: Sequence[Event]) -> None:
        """Before an upload joins the queue, so that other sessions' uploads do not wait for its rebuild."""
        await self._is_listed.wait()
        if self._unrecovered and (awaited := {event.session_id for event in events} & self._unrecovered):
            await self._recover_some(awaited)

    async def _recover_some(self, session_ids: set[str]) -> None:
        async with self._recovering:
            rebuilt = await self._rebuild(list(session_ids & self._unrecovered))
            async with self._lock:
                self._install(each for each in rebuilt if each.state.session_id in self._unrecovered)
                self._unrecovered -= session_ids
                await self._route()

    async def _apply(self, decisions: list[Decision]) -> None:
        """A session that is not in memory gets its decisions when it is rebuilt."""
        async with self._lock:
            # Recovery may have read its decisions just before this one.
            await self._restore({decision.session_id for decision in decisions} & self._unrecovered)
            for decision in decisions:
                self._ended.pop(decision.session_id, None)
                self._tracker.apply(decision)

    async def _tick_regularly(self) -> None:
        while True:
            # A tick visits every session, so it comes less often when there are many.
            await asyncio.sleep(_TICK_SECONDS * (1 + len(self._tracker.sessions) / 50_000))
            await aretry(self.tick)

    async def _watch_lag(self) -> None:
        while True:
            now = self._backends.clock()
            if (
                not (self._uploads.waiting or self._lock.locked())
                and now - self._refused_at >= _GRACE_AFTER_REFUSAL_SECONDS
            ):
                self._behind_since = None  # The senders that were refused have not tried again.
            self._backends.monitor.current.detection_lag_seconds = max(now - (self._behind_since or now), 0.0)
            await asyncio.sleep(_TICK_SECONDS)


class Rebuilt(NamedTuple):
    state: SessionState
    # From events that the stored summary does not count. A crash may have kept these from the router.
    raised: list[Raised]
    is_ahead_of_summary: bool


def rebuild(backends: Backends, detector: Detector, session_ids: Sequence[str]) -> list[Rebuilt]:
    """Rebuild the state of each of these sessions that the store has, from its events and decisions. Blocks."""
    rebuilt = []
    summaries = None
    for session_id, history in groupby(backends.store.history(session_ids), key=lambda each: each.event.session_id):
        if summaries is None:  # Only now, since most calls are about sessions that are new.
            summaries = backends.store.sessions(session_ids)
        decisions = backends.router.decisions(session_id)
        rebuilt.append(_rebuild_one(session_id, detector, history, summaries.get(session_id), decisions))
    now = backends.clock()
    for state, _, _ in rebuilt:
        if not state.replay:
            # An agent could not be heard while we were away, so its silence counts from here.
            state.last_heard_at = now
    return rebuilt


def _rebuild_one(
    session_id: str,
    detector: Detector,
    history: Iterable[Received],
    summary: SessionSummary | None,
    decisions: Iterable[Decision],
) -> Rebuilt:
    settled = summary.events if summary else 0
    # Today's baselines must not mark as raised an anomaly that was never sent.
    without_baselines = Detector(detector.config)
    rerun = Rerun(session_id, without_baselines, decisions)
    raised: list[Raised] = []
    for received in history:
        if rerun.state.events >= settled:
            rerun.detector = without_baselines if received.replay else detector
            raised += [Raised(alert, received.replay) for alert in rerun.observe(received)]
        else:
            rerun.observe(received)
            if summary and rerun.state.events == settled:
                _restore_flags(summary, rerun.state)
    return Rebuilt(rerun.finish(), raised, rerun.state.events > settled)


def _restore_flags(summary: SessionSummary, state: SessionState) -> None:
    """Restore what the events cannot: flags that were set by a tick, or under an earlier config."""
    state.revision = max(state.revision, summary.revision)
    state.stuck, state.budget_exhausted, state.expired = summary.stuck, summary.budget_exhausted, summary.expired
