"""Many sessions at once: finds each event's state, and says what a host must save or free."""

from typing import NamedTuple

from stallwatch.detect.detector import Detector
from stallwatch.detect.state import SessionState
from stallwatch.events import Alert, Decision, Event, Replay


class Changes(NamedTuple):
    changed: list[SessionState]
    freed: list[str]


class SessionTracker:
    """A host restores sessions by putting them into `sessions`, and hands them over by taking them out.

    Replayed events say nothing about now, so neither the host's clock nor today's baselines judge their sessions.
    """

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.sessions: dict[str, SessionState] = {}
        self._changed: dict[str, SessionState] = {}
        self._freed: set[str] = set()

    def observe(self, event: Event, arrived_at: float, replay: Replay | None = None) -> list[Alert]:
        state = self.sessions.get(event.session_id)
        if state is None:
            state = self.sessions[event.session_id] = SessionState(session_id=event.session_id)
            self._freed.discard(event.session_id)
        revision = state.revision
        alerts = self.detector.observe(state, event, arrived_at, baselines=replay is None)
        if state.revision != revision:
            state.replay = replay
            self._changed[event.session_id] = state
        return alerts

    def apply(self, decision: Decision) -> None:
        if state := self.sessions.get(decision.session_id):
            self.detector.apply(state, decision)
            self._changed[decision.session_id] = state

    def forget(self, session_id: str) -> None:
        """Drop a session and its unsaved changes, as when its data is deleted."""
        self._changed.pop(session_id, None)
        if self.sessions.pop(session_id, None):
            self._freed.add(session_id)

    def tick(self, now: float) -> list[Alert]:
        """Raise the alerts that time alone causes, and free sessions that have been over for long enough.

        Tick only up to the time that the input has been read to, or a backlog would look like silence.
        """
        alerts: list[Alert] = []
        forget_before = now - self.detector.config.remember_ended_seconds
        for session_id, state in list(self.sessions.items()):
            revision = state.revision
            if state.replay:
                self.detector.age(state, now)
            else:
                alerts += self.detector.tick(state, now)
            if state.revision != revision:
                self._changed[session_id] = state
            if not state.is_open and state.last_heard_at <= forget_before:
                del self.sessions[session_id]
                self._freed.add(session_id)
        return alerts

    @property
    def unsaved(self) -> int:
        return len(self._changed)

    def take_changes(self) -> Changes:
        """What happened since the last call. A session can be in both lists: store its summary, then free it."""
        changes = Changes(list(self._changed.values()), sorted(self._freed))
        self._changed, self._freed = {}, set()
        return changes
