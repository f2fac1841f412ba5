"""Detection over files, storing nothing."""

from collections.abc import Iterable

from stallwatch.config import Config
from stallwatch.events import Alert, Event
from stallwatch.scan.run import scan_events

__all__ = ["find_alerts"]


def find_alerts(events: Iterable[Event], config: Config | None = None) -> list[Alert]:
    """The alerts that `stallwatch scan` gives for these events, session by session."""
    with scan_events(events, config or Config()) as sessions:
        return [alert for session in sessions for alert in session.alerts]
