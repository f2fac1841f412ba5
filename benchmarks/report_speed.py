"""How long `stallwatch report` takes over a million sessions, from starting the command to its exit.

All sessions fall in the two weeks compared. They have 50 task types, long-tailed turns, five labels (one of them an
id that no two sessions share) and three tools. Ten task types regress, so the search for causes runs too.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import UTC
from itertools import islice
from tempfile import TemporaryDirectory

from benchmarks.support import print_figures
from stallwatch.config import load_config
from stallwatch.events import SessionSummary, Usage
from stallwatch.report import Week
from stallwatch.store import Store

WEEK = Week.parse("2026-W47", UTC)
TASK_TYPES, REGRESSING = 50, 10


def sessions(count: int) -> Iterator[SessionSummary]:
    draw = random.Random(1)
    for index in range(count):
        started_at, task = draw.uniform(WEEK.shifted(-1).start, WEEK.end), index % TASK_TYPES
        is_new = started_at >= WEEK.start and task < REGRESSING and draw.random() < 2 / 3
        turns = 1 + int(draw.lognormvariate(2.3, 0.7) * (2.5 if is_new else 1))
        labels = {name: f"{name}-{draw.randrange(size)}" for name, size in (("model", 3), ("team", 12), ("host", 200))}
        yield SessionSummary(
            session_id=f"{draw.getrandbits(128):032x}",
            revision=1,
            task_type=f"task-{task}",
            labels=labels | {"prompt_version": "v8" if is_new else "v7", "request": str(index)},
            started_at=started_at,
            last_event_at=started_at + 60,
            usage=Usage(turns=turns, tool_calls=turns + 1),
            calls_by_tool={"search": turns // 2, "read": turns - turns // 2, "answer": 1},
            ended=True,
            outcome="completed" if draw.random() < 0.95 else "error",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    count = 20_000 if parser.parse_args().quick else 1_000_000
    with TemporaryDirectory() as folder:
        with Store.open(load_config(overrides={"store.data": folder})) as store:
            remaining = sessions(count)
            while batch := list(islice(remaining, 100_000)):
                store.insert_sessions(batch)
        command = [sys.executable, "-m", "stallwatch", "report", "--data", folder, "--week", str(WEEK), "--json"]
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            seconds.append(time.perf_counter() - started)
    explained = sum(row["causes"][0]["value"] == "v8" for row in report["regressions"] if row["causes"])
    print_figures(
        f"The weekly report over {count:,} sessions",
        {
            "seconds, median of 3": sorted(seconds)[1],
            "seconds, slowest": max(seconds),
            "regressions found with their cause": f"{explained} of {REGRESSING}",
        },
    )


if __name__ == "__main__":
    main()
