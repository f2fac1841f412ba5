"""Stored weeks of sessions, for tests of the weekly report."""

from itertools import count

from tests.support.script import MONDAY
from tests.support.store import summary

WEEK = "2026-W47"
WEEK_SECONDS = 7 * 86400
# Tuesday of the week after.
AFTERWARDS = MONDAY + WEEK_SECONDS + 86400

_ids = count()


def add_sessions(store, task_type, turns, *, week=0, start=MONDAY, **fields):
    """One session for each number in `turns`, in the week that many after WEEK. Each turn calls `search` once."""
    store.insert_sessions(
        summary(
            f"{task_type}-{next(_ids)}",
            task_type,
            at=start + week * WEEK_SECONDS,
            turns=length,
            **({"calls_by_tool": {"search": length, "answer": 1}} | fields),
        )
        for length in turns
    )


def around(mean, sessions=30):
    """Lengths whose average is exactly `mean`, for a multiple of three sessions."""
    return [mean - 1 + index % 3 for index in range(sessions)]


def add_rollout(store, task_type="refund", *, week=0, label="prompt_version", value="v8"):
    """Ten turns in the week before; then a new version has two thirds of the sessions and takes 22."""
    add_sessions(store, task_type, around(10, 45), week=week - 1, labels={label: "v7", "team": "care"})
    add_sessions(store, task_type, around(10, 15), week=week, labels={label: "v7", "team": "care"})
    add_sessions(store, task_type, around(22, 30), week=week, labels={label: value, "team": "care"})
