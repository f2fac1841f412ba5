"""Scores a detector's first alarms against the corpus's grades and the cases' expected verdicts.

A runaway is an unsolved session that ran into its limit. Interrupted: the share of solved sessions with an alarm.
Caught: the share of runaways with an alarm before their last turn. Saved: the share of all runaways' turns that came
after the alarm. A case is right if it is healthy and has no alarm, or stuck with its first alarm between its onset and
its deadline.
"""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

# The `seq` of each session's first alarm, or None, by session id.
Alarms = Mapping[str, int | None]


class Session(NamedTuple):
    session_id: str
    # A JSON array without the session's end, which would give its outcome away.
    events: bytes
    # The `seq` of each assistant turn or, where there is none, of each tool call.
    steps: list[int]
    ran_into_limit: bool


def read_sessions(lines: Iterable[bytes]) -> list[Session]:
    grouped = defaultdict(list)
    for event in map(msgspec.json.decode, lines):
        grouped[event["session_id"]].append(event)
    return [_session(session_id, events) for session_id, events in grouped.items()]


def read_rows(files: Iterable[Path]) -> dict[str, dict[str, str]]:
    """The rows of these CSV files by session id."""
    rows = {}
    for file in files:
        with file.open(encoding="utf-8", newline="") as lines:
            rows |= {row["session_id"]: row for row in csv.DictReader(lines)}
    return rows


def corpus_scores(alarms: Alarms, sessions: list[Session], labels: Mapping[str, Mapping[str, str]]) -> str:
    solved = [session for session in sessions if labels[session.session_id]["solved"] == "1"]
    unsolved = [session for session in sessions if labels[session.session_id]["solved"] == "0"]
    runaways = [session for session in unsolved if session.ran_into_limit]
    interrupted = sum(alarms[session.session_id] is not None for session in solved)
    saved = [_steps_after(session, alarms[session.session_id]) for session in runaways]
    return (
        f"interrupted {_percent(interrupted, len(solved))} of {len(solved):,}, "
        f"caught {_percent(sum(map(bool, saved)), len(runaways))} of {len(runaways):,}, "
        f"saved {_percent(sum(saved), sum(len(session.steps) for session in runaways))}"
    )


def case_scores(alarms: Alarms, expected: Mapping[str, Mapping[str, str]]) -> str:
    cases = [(case, alarms[session_id]) for session_id, case in expected.items() if session_id in alarms]
    false = sum(alarm is not None for case, alarm in cases if case["verdict"] == "healthy")
    missed = sum(
        alarm is None or not int(case["onset_seq"]) <= alarm <= int(case["deadline_seq"])
        for case, alarm in cases
        if case["verdict"] != "healthy"
    )
    return f"{len(cases) - missed - false} of {len(cases)} right, {missed} missed, {false} false"


def _session(session_id: str, events: list[dict]) -> Session:
    turns = [event["seq"] for event in events if event.get("role") == "assistant"]
    return Session(
        session_id,
        events=msgspec.json.encode([event for event in events if event["type"] != "session_end"]),
        steps=turns or [event["seq"] for event in events if event["type"] == "tool_call"],
        ran_into_limit=events[-1].get("outcome") == "budget_exhausted",
    )


def _steps_after(session: Session, alarm: int | None) -> int:
    return 0 if alarm is None else sum(seq > alarm for seq in session.steps)


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.2%}" if whole else "n/a"
