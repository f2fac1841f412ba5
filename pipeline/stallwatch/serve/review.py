"""Adds the alerts that replayed sessions would have caused live, beyond those that one session shows by itself.

Files come in any order, so this is done from the store and in event time, after a replay has finished.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import msgspec

from stallwatch.config import Config
from stallwatch.detect import BaselineHistory, Detector, Rerun
from stallwatch.detect.baselines import LENGTHS, alert_line
from stallwatch.errors import NewerDataError, UnreachableError
from stallwatch.events import UNKNOWN, Alert, Replay, SessionSummary
from stallwatch.metrics import evaluate_rules
from stallwatch.report import Week, week_alerts
from stallwatch.serve.pipeline import Backends
from stallwatch.store import Filter, Store, replays
from stallwatch.stream.records import Raised
from stallwatch.stream.topics import read_meta, write_meta

T = TypeVar("T")

MARK_FILE = "replay-reviewed.json"
MARK_VERSION = 1
_MARK_KEY = b"replay-reviewed"

_DAY = 86400
# A session is read again if it comes this close to the alert line at its start or end. The line can dip in between.
_MARGIN = 1 / 3

_STEPS_PER_WINDOW = 2


class _Versioned(msgspec.Struct):
    version: int


class _Mark(_Versioned):
    """The `arrival` of the last summary reviewed. Without it all is reviewed again, which only takes time."""

    arrival: int


class ReplayReview:
    def __init__(self, backends: Backends, reviewed: int) -> None:
        self._backends = backends
        self._after = reviewed
        self._running = asyncio.Lock()

    async def run(self) -> None:
        """Review what was replayed since the last time. Ids are deterministic, so a repeat adds nothing."""
        backends = self._backends
        async with self._running:
            if backends.config.store.postgres:  # Another server may have led meanwhile.
                self._after = await asyncio.to_thread(read_mark, backends.config)
            latest = await backends.read(replays.latest_arrivals, backends.store, self._after)
            if not latest:
                return
            for task_type in sorted(latest.keys() - {UNKNOWN}):
                await backends.route_and_store(await backends.read(self._anomalies, task_type))
            timeline = await backends.read(Timeline, backends.store, backends.config, self._after)
            # One moment at a time, since a rule looks in the store for what it has raised before.
            for moment in timeline.rule_moments(backends.clock()):
                await self._raise_about_fleet(evaluate_rules, moment)
            for week in timeline.finished_weeks(backends.clock()):
                await self._raise_about_fleet(week_alerts, week)
            self._after = max(latest.values())
            await asyncio.to_thread(_write_mark, backends.config, self._after)

    def _anomalies(self, task_type: str) -> list[Raised]:
        store, config = self._backends.store, self._backends.config
        if not (sessions := replays.new_sessions(store, task_type, self._after)):
            return []
        days = config.detection.baseline_days
        history = BaselineHistory(days)
        for summary in replays.healthy_sessions(store, task_type, sessions[0].started_at - days * _DAY):
            history.add(summary)
        detector = Detector(config.detection, history)
        raised = []
        suspects = _suspects(sessions, history, config, task_type)
        for session_id, events in groupby(store.history(suspects), key=lambda each: each.event.session_id):
            rerun = Rerun(session_id, detector, self._backends.router.decisions(session_id))
            for received in events:
                alerts = rerun.observe(received)
                if received.replay:
                    raised += [Raised(each, received.replay) for each in alerts if each.kind == "turn_count_anomaly"]
        return raised

    async def _raise_about_fleet(self, find: Callable[[Store, Config, T], list[Alert]], when: T) -> None:
        """An alert that rests mostly on live sessions is the schedule's to raise."""
        backends = self._backends
        for alert in await backends.read(find, backends.store, backends.config, when):
            if source := await backends.read(source_of, alert, backends.store, backends.config):
                await backends.route_and_store([Raised(alert, source)])


def _suspects(sessions: list[SessionSummary], history: BaselineHistory, config: Config, name: str) -> Iterator[str]:
    """The sessions long enough to be worth reading again."""
    multiple = config.detection.rules_for(name).turn_multiple * (1 - _MARGIN)
    for session in sessions:
        baselines = filter(None, (history.at(name, end) for end in (session.started_at, session.last_event_at)))
        lines = ((length, alert_line(each, length, multiple)) for each in baselines for length in LENGTHS)
        if any(getattr(session.usage, length) > line for length, line in lines):
            yield session.session_id


def read_mark(config: Config) -> int:
    """From the data folder, or from Kafka where several servers take turns to lead."""
    file = Path(config.store.data) / MARK_FILE
    try:
        data = b"".join(read_meta(config.kafka, _MARK_KEY)[-1:]) if config.store.postgres else file.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).version) > MARK_VERSION:
            raise NewerDataError("the review's mark" if config.store.postgres else str(file), version, MARK_VERSION)
        return msgspec.json.decode(data, type=_Mark).arrival
    except (OSError, msgspec.DecodeError):
        return 0


def _write_mark(config: Config, arrival: int) -> None:
    data = msgspec.json.encode(_Mark(MARK_VERSION, arrival))
    with contextlib.suppress(OSError, UnreachableError):
        if config.store.postgres:
            write_meta(config.kafka, _MARK_KEY, data)
        else:
            (Path(config.store.data) / MARK_FILE).write_bytes(data)


class Timeline:
    """The moments and weeks in a replay's past at which a fleet rule could fire.

    It counts sessions by the step of time in which they started. New ones were replayed and stored since `after`.
    """

    def __init__(self, store: Store, config: Config, after: int) -> None:
        self._config = config
        self._step = max(int(config.metrics.window_hours * 3600 / _STEPS_PER_WINDOW), 1)
        self._counts = replays.counts_by_step(store, self._step, after)
        self._new = [step for step, counts in self._counts.items() if counts["new"]]

    def rule_moments(self, now: float) -> list[float]:
        """The end of each step with new sessions, unless its window is surely below every rule's minimum sample."""
        rules = self._config.metrics
        return sorted(
            {
                min((step + 1) * self._step, now)
                for step in self._new
                if self._sum("started", step - _STEPS_PER_WINDOW, step) >= rules.min_sessions
                or self._sum("got_stuck", step - _STEPS_PER_WINDOW, step) >= rules.min_stuck_sessions
            }
        )

    def finished_weeks(self, now: float) -> list[Week]:
        """Each week with new sessions and the next, which is compared with it, unless it has too few."""
        zone = self._config.report.zone()
        edges = [(step + side) * self._step for step in self._new for side in (0, 1)]
        weeks = {Week.containing(min(edge, now), zone).shifted(ahead) for edge in edges for ahead in (0, 1)}
        return [
            week
            for week in sorted(weeks, key=lambda week: week.start)
            if week.end <= now
            and self._sum("started", int(week.start // self._step), int(week.end // self._step))
            >= self._config.report.min_sessions
        ]

    def _sum(self, count: str, first: int, last: int) -> int:
        return sum(self._counts[step][count] for step in range(first, last + 1) if step in self._counts)


def source_of(alert: Alert, store: Store, config: Config) -> Replay | None:
    """How most of the sessions behind a fleet alert came in, which decides whether it pages. None means live."""
    if "week" in alert.evidence:
        week = Week.parse(alert.evidence["week"], config.report.zone())
        since, until = week.start, week.end
    else:
        until = alert.ts.timestamp()
        since = until - config.metrics.window_hours * 3600
    where = Filter(since=since, until=until, task_type=alert.task_type, labels=alert.labels)
    return replays.commonest_source(store, where)
