"""Adds the alerts that depend on other sessions: length against the baseline of the time, and silence."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from stallwatch.config.detection import DetectionConfig
from stallwatch.detect import BaselineHistory, Detector
from stallwatch.events import UNKNOWN, Alert
from stallwatch.scan.spool import POINT, Judged, read_sessions


class SecondPass:
    """With every completion known beforehand, the order of files and lines makes no difference."""

    def __init__(self, spools: list[Path], config: DetectionConfig, latest: float) -> None:
        self._spools, self._latest = spools, latest
        self.history = BaselineHistory(config.baseline_days)
        self._detector = Detector(config, self.history)
        for session in self._judged():
            self.history.add(session.state.summary())

    def __iter__(self) -> Iterator[Judged]:
        for session in self._judged():
            session.alerts += self._length_alerts(session) + self._detector.tick(session.state, self._latest)
            session.alerts.sort(key=lambda alert: alert.seq or 0)
            yield session

    def has_baseline(self, task_type: str) -> bool:
        return task_type != UNKNOWN and self.history.sessions(task_type) >= self._detector.config.baseline_min_sessions

    def _judged(self) -> Iterator[Judged]:
        for spool in self._spools:
            yield from read_sessions(spool)

    def _length_alerts(self, session: Judged) -> list[Alert]:
        final = session.state
        if not self.has_baseline(final.task_type) or not self._could_be_anomalous(session):
            return []
        then = replace(final)
        for seq, *figures in POINT.iter_unpack(session.timeline):
            then.last_event_at, then.assistant_turns, then.tool_calls, then.retries, then.tokens, then.cost_usd = (
                figures
            )
            if alerts := self._detector.judge_length(then, seq, then.last_event_at):
                return alerts
        return []

    def _could_be_anomalous(self, session: Judged) -> bool:
        """Lengths only grow, so a look at the end is enough, under each baseline that the session lived through."""
        final = session.state
        at_start, at_end = (self.history.at(final.task_type, ts) for ts in (final.started_at, final.last_event_at))
        if self.history.completed_between(final.task_type, final.started_at, final.last_event_at) > 1:
            return True
        times = (final.last_event_at,) if at_start is at_end else (final.started_at, final.last_event_at)
        return any(self._detector.judge_length(replace(final, raised=[]), final.last_seq, ts) for ts in times)
