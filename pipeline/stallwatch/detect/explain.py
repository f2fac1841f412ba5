"""Judges a session again, keeping the evidence of every step."""

from collections import deque
from collections.abc import Iterable
from operator import attrgetter

from stallwatch.config.detection import DetectionConfig
from stallwatch.detect.detector import Detector
from stallwatch.detect.loops import StepEvidence
from stallwatch.detect.state import SessionState
from stallwatch.events import Decision, Event


def explain(
    events: Iterable[Event], config: DetectionConfig | None = None, decisions: Iterable[Decision] = ()
) -> list[StepEvidence]:
    """The evidence at each turn and call of one session. A decision applies before the first event after its time."""
    steps: list[StepEvidence] = []
    detector = Detector(config, on_step=steps.append)
    waiting = deque(sorted(decisions, key=attrgetter("ts")))
    state: SessionState | None = None
    for event in events:
        state = state or SessionState(session_id=event.session_id)
        while waiting and event.ts is not None and waiting[0].ts <= event.ts:
            detector.apply(state, waiting.popleft())
        detector.observe(state, event, state.last_event_at)
    return steps
