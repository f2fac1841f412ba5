"""Graded sessions, and the figures that a detector's first pages earn on them.

A runaway is an unsolved session that ran into its limit. Interrupted: the share of solved sessions with a page.
Caught: the share of runaways with a page before their last turn. Saved: the share of all runaways' turns that came
after the page. A case is right if it is healthy and has no page, or stuck with its first page between its onset and
its deadline.
"""

import csv
import gzip
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from stallwatch.detect import Detector, SessionState
from stallwatch.events import Event, SessionEnd, ToolCall, Turn, decode_event
from tests.support.disguises import DISGUISES, disguised
from tests.support.healthy_sessions import HEALTHY
from tests.support.held_out_disguises import HELD_OUT_DISGUISES
from tests.support.script import Script
from tests.support.stuck_sessions import STUCK

# The `seq` of each session's first page, or None, by session id.
Pages = Mapping[str, int | None]


class Run(NamedTuple):
    session_id: str
    source: str
    verdict: Literal["solved", "runaway", "other", "healthy", "stuck"]
    # Without the session's end, which would give its outcome away.
    events: list[Event]
    # For a stuck case, the first and last `seq` at which a page is right.
    onset: int = 0
    deadline: int = 0

    def turns(self) -> list[int]:
        """The `seq` of each assistant turn or, where there is none, of each tool call."""
        turns = [event for event in self.events if isinstance(event, Turn) and event.role == "assistant"]
        return [event.seq for event in turns or self.events if isinstance(event, Turn | ToolCall)]

    def in_disguise(self, name: str) -> "Run":
        return self._replace(events=disguised(self.events, (DISGUISES | HELD_OUT_DISGUISES)[name], len(self.events)))


def read_corpus(folder: Path) -> list[Run]:
    """A folder of `NAME.jsonl.gz`, each with a `NAME.labels.csv` that has `session_id` and `solved`."""
    runs = []
    for file in sorted(folder.glob("*.jsonl.gz")):
        source = file.name.removesuffix(".jsonl.gz")
        sessions = _sessions(gzip.decompress(file.read_bytes()).splitlines())
        for label in _rows(folder / f"{source}.labels.csv"):
            events = sessions[label["session_id"]]
            ran_out = label["solved"] == "0" and getattr(events[-1], "outcome", None) == "budget_exhausted"
            verdict = "solved" if label["solved"] == "1" else "runaway" if ran_out else "other"
            runs.append(Run(label["session_id"], source, verdict, _without_end(events)))
    return runs


def ungraded(lines: Iterable[bytes]) -> list[Run]:
    return [Run(session_id, "", "other", _without_end(events)) for session_id, events in _sessions(lines).items()]


def read_cases(folder: Path) -> list[Run]:
    """A folder of `NAME.jsonl`, with an `expected.csv`. A case's source is its name."""
    sessions = _sessions(line for file in sorted(folder.glob("*.jsonl")) for line in file.read_bytes().splitlines())
    return [
        Run(
            case["session_id"],
            case["name"],
            case["verdict"],
            _without_end(sessions[case["session_id"]]),
            int(case["onset_seq"] or 0),
            int(case["deadline_seq"] or 0),
        )
        for case in _rows(folder / "expected.csv")
    ]


def scripted_cases(seeds: Iterable[int]) -> list[Run]:
    """The kinds of loop and of healthy work that the tests hold."""
    runs = []
    for seed in seeds:
        for name, (build, _, by_turn) in ({name: (build, None, 0) for name, build in HEALTHY.items()} | STUCK).items():
            build(script := Script(f"{name}-{seed}"), random.Random(seed))
            run = Run(script.session_id, name, "stuck" if by_turn else "healthy", script.events)
            runs.append(run._replace(deadline=[*run.turns()[by_turn:], len(run.events)][0] - 1))
    return runs


def first_pages(runs: Iterable[Run], detector: Detector) -> Pages:
    def first_page(run: Run) -> int | None:
        state = SessionState(session_id=run.session_id)
        alerts = (alert for event in run.events for alert in detector.observe(state, event, event.ts or 0.0))
        return next((alert.seq for alert in alerts if alert.severity == "P1"), None)

    return {run.session_id: first_page(run) for run in runs}


class Figures(NamedTuple):
    solved: int
    interrupted: int
    runaways: int
    caught: int
    turns: int
    saved: int

    def __str__(self) -> str:
        return (
            f"caught {_percent(self.caught, self.runaways)} of {self.runaways:,}, "
            f"saved {_percent(self.saved, self.turns)}, "
            f"interrupted {_percent(self.interrupted, self.solved, 2)} ({self.interrupted} of {self.solved:,})"
        )


def figures(runs: Iterable[Run], pages: Pages) -> Figures:
    interrupted, saved, turns = [], [], 0
    for run in runs:
        page = pages[run.session_id]
        if run.verdict == "solved":
            interrupted.append(page is not None)
        elif run.verdict == "runaway":
            turns += len(run.turns())
            saved.append(0 if page is None else sum(seq > page for seq in run.turns()))
    return Figures(len(interrupted), sum(interrupted), len(saved), sum(map(bool, saved)), turns, sum(saved))


def wrong_cases(cases: Iterable[Run], pages: Pages) -> tuple[list[str], list[str]]:
    """The names of the stuck cases that were missed, and of the healthy ones that were paged."""
    missed, false = [], []
    for case in cases:
        page = pages[case.session_id]
        if case.verdict == "healthy":
            false += [case.source] * (page is not None)
        elif page is None or not case.onset <= page <= case.deadline:
            missed.append(case.source)
    return missed, false


def case_figures(cases: list[Run], pages: Pages) -> str:
    missed, false = wrong_cases(cases, pages)
    return f"{len(cases) - len(missed) - len(false)} of {len(cases)} right, {len(missed)} missed, {len(false)} false"


def _sessions(lines: Iterable[bytes]) -> dict[str, list[Event]]:
    sessions = defaultdict(list)
    for event in map(decode_event, lines):
        sessions[event.session_id].append(event)
    return sessions


def _without_end(events: list[Event]) -> list[Event]:
    return [event for event in events if not isinstance(event, SessionEnd)]


def _rows(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines))


def _percent(part: int, whole: int, digits: int = 1) -> str:
    return f"{part / whole:.{digits}%}" if whole else "n/a"
