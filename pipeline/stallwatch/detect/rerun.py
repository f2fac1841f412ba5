"""The one way to run a stored session through detection again.

Events and decisions are merged by the host's clock, as they were the first time. An event's own `ts` plays no part in
the order, because an agent's clock can be wrong.
"""

from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from stallwatch.config.detection import DetectionConfig
from stallwatch.detect.detector import Detector
from stallwatch.detect.loops import StepEvidence
from stallwatch.detect.state import SessionState
from stallwatch.events import Alert, Decision, Event, Replay


class Received(NamedTuple):
    """An event as a host stores it."""

    event: Event
    arrived_at: float
    replay: Replay | None = None


class Rerun:
    """Takes one session's events in order of arrival. The caller may stop after any of them and go on later."""

    def __init__(self, session_id: str, detector: Detector, decisions: Iterable[Decision] = ()) -> None:
        self.state = SessionState(session_id=session_id)
        self.detector = detector
        self.set_decisions(decisions)

    def set_decisions(self, decisions: Iterable[Decision]) -> None:
        """Give all the session's decisions so far. The detector ignores those that it has already applied."""
        self._decisions = deque(sorted(decisions, key=attrgetter("ts")))

    def observe(self, received: Received) -> list[Alert]:
        """Apply the decisions made before the event arrived, and then the event."""
        while self._decisions and self._decisions[0].ts <= received.arrived_at:
            self.detector.apply(self.state, self._decisions.popleft())
        self.state.replay = received.replay
        try:
            return self.detector.observe(self.state, received.event, received.arrived_at)
        except Exception:
            # Detection failed on this event the first time too, and the host kept it as a dead letter.
            return []

    def finish(self) -> SessionState:
        """Apply the decisions made after the last event, so that the state is ready for live events."""
        while self._decisions:
            self.detector.apply(self.state, self._decisions.popleft())
        return self.state


def explain(events: Iterable[Event], config: DetectionConfig | None = None) -> list[StepEvidence]:
    """The evidence at each turn and call of one session that was read from a file."""
    steps: list[StepEvidence] = []
    rerun = Rerun("", Detector(config, on_step=steps.append))
    for event in events:
        rerun.state.session_id = event.session_id
        rerun.observe(Received(event, rerun.state.last_event_at))
    return steps
