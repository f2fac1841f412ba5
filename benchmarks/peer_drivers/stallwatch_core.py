"""stallwatch with default settings: `Detector.observe` on every event. An alarm is a P1."""

from collections.abc import Iterator

from benchmarks.peer_drivers.sessions import RawEvent, Stopwatch
from stallwatch.detect import Detector, SessionState
from stallwatch.events import event_from_mapping

_DETECTOR = Detector()


def alarms(events: list[RawEvent], stopwatch: Stopwatch) -> Iterator[int]:
    decoded = [event_from_mapping(event) for event in events]
    state = SessionState(session_id=decoded[0].session_id)
    with stopwatch:
        alerts = [alert for event in decoded for alert in _DETECTOR.observe(state, event, event.ts or 0.0)]
    return (alert.seq for alert in alerts if alert.severity == "P1")
