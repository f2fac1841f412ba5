"""The past sessions that `backtest`, `propose` and `calibrate` learn from: in files, or in the store."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from stallwatch.config import Config
from stallwatch.detect import BaselineHistory, Detector, Received, Rerun
from stallwatch.events import Alert, Decision, Event, SessionSummary, Usage
from stallwatch.readers import ReadReport, read_files
from stallwatch.scan.passes import SecondPass
from stallwatch.scan.run import scan_events, scan_files, total_size
from stallwatch.store import MARKED_WRONG, Filter
from stallwatch.store.history import Cursor, Page, Part, Recorded

# Given what is being done, it yields a function to call with how much is done and how much there is.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


def is_marked(alerts: Iterable[Alert]) -> bool:
    """Whether a person has said that the session was fine: an alert is marked wrong, and no P1 stands."""
    marks = [MARKED_WRONG in alert.evidence for alert in alerts if alert.severity == "P1"]
    return all(marks) if marks else any(MARKED_WRONG in alert.evidence for alert in alerts)


def is_healthy(summary: SessionSummary, alerts: Iterable[Alert] = ()) -> bool:
    """Whether it needed no page. One that completed only after a resume was helped by its page."""
    return (summary.outcome == "completed" and not summary.resumes.times) or is_marked(alerts)


@dataclass
class FileHistory:
    """`on_first_reading` gets the report of the first pass, since every pass meets the same bad records."""

    files: Sequence[Path]
    format_name: str | None
    progress: ProgressBar
    on_first_reading: Callable[[ReadReport], None]
    # Files hold no marks and no resumes, so their outcomes alone say what was healthy.
    healthy: dict[str, bool] = field(default_factory=dict)
    _was_read: bool = False

    @contextmanager
    def scan(self, config: Config, *, with_peaks: bool = False) -> Iterator[SecondPass]:
        report, size = ReadReport(), total_size(self.files)
        with ExitStack() as stack:
            with self.progress("Judging") as show:
                scan = scan_files(
                    self.files,
                    config,
                    report,
                    format_name=self.format_name,
                    with_peaks=with_peaks,
                    on_progress=lambda done: show(done, size),
                )
                sessions = stack.enter_context(scan)
            if not self._was_read:
                self._was_read = True
                self.on_first_reading(report)
            yield sessions

    def alerted(self, config: Config) -> Iterator[tuple[Recorded, Iterable[Received]]]:
        """The sessions that have a P1, in as many pieces as the files have them in."""
        with self.scan(config) as sessions:
            paged = {
                each.state.session_id: Recorded(each.state.summary(), each.alerts)
                for each in sessions
                if each.state.stuck
            }
        report, size = ReadReport(), total_size(self.files)
        events = read_files(self.files, report, format=self.format_name, config=config) if paged else ()
        with self.progress("Reading") as show:
            for session_id, run in groupby(events, key=lambda event: event.session_id):
                show(report.bytes_read, size)
                if session := paged.get(session_id):
                    yield session, (Received(each, each.ts or session.summary.started_at, "quiet") for each in run)


@dataclass
class StoredHistory:
    """`read` gets a page from the store, or from the `serve` that holds it."""

    read: Callable[[Filter, Part, Cursor], Page]
    where: Filter
    progress: ProgressBar
    # Filled in while reading: the sessions of which a mark or a resume says more than the outcome does.
    healthy: dict[str, bool] = field(default_factory=dict)
    # Sessions are kept longer than their events. These were left out of the latest pass.
    without_events: int = 0

    def sessions(self, part: Part = "all") -> Iterator[tuple[Recorded, Iterator[Received]]]:
        """One session's events must be used before the next session is asked for."""
        self.without_events = 0
        for _, pieces in groupby(self._pieces(self.where, part, "Judging"), key=lambda each: each.summary.session_id):
            first = next(pieces)
            if not first.events:
                self.without_events += 1
                continue
            if (healthy := is_healthy(first.summary, first.alerts)) != (first.summary.outcome == "completed"):
                self.healthy[first.summary.session_id] = healthy
            rest = chain.from_iterable(piece.events for piece in pieces)  # noqa: B031 - the first is taken above
            yield replace(first, events=[]), chain(first.events, rest)

    def alerted(self, config: Config) -> Iterator[tuple[Recorded, Iterable[Received]]]:
        return self.sessions("alerted")

    def scan(self, config: Config, *, with_peaks: bool = False) -> AbstractContextManager[SecondPass]:
        """Judge the events as if they came from files, so as if nobody had paused or resumed anything."""
        events: Iterator[Event] = (received.event for _, own in self.sessions() for received in own)
        return scan_events(events, config, with_peaks=with_peaks)

    def baselines(self, config: Config) -> BaselineHistory:
        """A baseline is of a whole task type, and of the days before a session, so the filter is widened."""
        days = config.detection.baseline_days
        since = self.where.since and max(self.where.since - days * 86400, 0)
        history = BaselineHistory(days)
        for session in self._pieces(replace(self.where, since=since, labels={}), "summaries", "Reading baselines"):
            history.add(session.summary)
        return history

    def _pieces(self, where: Filter, part: Part, description: str) -> Iterator[Recorded]:
        cursor: Cursor | None = Cursor()
        done = total = 0
        with self.progress(description) as show:
            while cursor:
                page = self.read(where, part, cursor)
                cursor, total = page.next, page.total or total
                yield from page.sessions
                done += len(page.sessions) - bool(cursor and cursor.arrival)
                show(done, total)


History = FileHistory | StoredHistory


class Retrial:
    """Runs a stored session under another config, with the silences and the orders that it had.

    An order that answered an alert is left out unless that alert comes again. Otherwise a resume would drop the
    evidence of a loop that the new config has yet to page, and every looser config would seem to spare it.
    """

    def __init__(self, session: Recorded, detector: Detector) -> None:
        self._session, self._rerun = session, Rerun(session.summary.session_id, detector)
        self._orders = deque(sorted(session.decisions, key=attrgetter("ts")))
        self._is_answer_skipped = False
        self.state = self._rerun.state
        self.alerts: list[Alert] = []
        # What the session had spent at each event that raised an alert, now or the first time.
        self.usage_at: dict[int | None, Usage] = {}

    def run(self, events: Iterable[Received], now: float, until: str | None = None) -> "Retrial":
        """Stop at the events that the summary knew of, or at the first alert of the kind `until`."""
        first_time = {alert.seq for alert in self._session.alerts}
        for received in events:
            if self.state.events >= self._session.summary.events:
                break
            self._pass_time(received.arrived_at)
            raised = self._rerun.observe(received)
            self.alerts += raised
            if raised or received.event.seq in first_time:
                self.usage_at[received.event.seq] = self.state.usage()
            if any(alert.kind == until for alert in raised):
                return self
        self._pass_time(now)
        return self

    def _pass_time(self, until: float) -> None:
        while self._orders and self._orders[0].ts <= until:
            order = self._orders.popleft()
            self._tick(order.ts)
            if self._applies(order):
                self._rerun.detector.apply(self.state, order)
        self._tick(until)

    def _tick(self, now: float) -> None:
        if self.state.replay is None:
            self.alerts += self._rerun.detector.tick(self.state, now)

    def _applies(self, order: Decision) -> bool:
        earlier: Counter[str] = Counter()
        for alert in self._session.alerts:
            earlier[alert.kind] += 1
            if alert.alert_id == order.alert_id:
                self._is_answer_skipped = sum(each.kind == alert.kind for each in self.alerts) < earlier[alert.kind]
                return not self._is_answer_skipped
        # A resume need not name its alert, and then belongs to the hold before it.
        applies = not (order.action == "resume" and self._is_answer_skipped)
        self._is_answer_skipped = False
        return applies
