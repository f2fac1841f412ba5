"""One session sends a million events all at once. The worker's memory must not grow with them.

The events are the corpus's turns and calls under one session id, and are all in the topic before the worker starts,
which is the worst burst there can be. Memory is the process's peak resident size.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import msgspec

from benchmarks.kafka_support import corpus_runs, default_fleet, fill, local_broker
from benchmarks.support import print_figures
from tests.support.workers import Workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    count = 100_000 if parser.parse_args().quick else 1_000_000
    steps = [event for run in corpus_runs() for event in run if event["type"] in ("turn", "tool_call")]
    events = (step | {"session_id": "endless", "seq": seq} for seq, step in zip(range(count), itertools.cycle(steps)))
    with local_broker() as broker, tempfile.TemporaryDirectory() as folder:
        fleet, peaks = default_fleet(broker), {}
        fill(fleet, ((b"endless", msgspec.json.encode(event)) for event in events))
        with Workers(fleet, Path(folder)) as workers:
            worker = workers.start_monitored().wait_ready()
            for milestone in (count // 10, count):
                while worker.metrics()["stallwatch_worker_records_total"] < milestone:
                    time.sleep(0.2)
                peaks[f"peak memory after {milestone:,} events, MB"] = worker.peak_memory() / 1e6
            worker.stop()
        counted = fleet.sessions()["endless"]["events"]
        largest = max(len(record.value) for record in fleet.records(fleet.topics.changelog))
    figures = {"events counted": f"{counted:,}", "stored state, largest, KB": largest / 1e3}
    print_figures(f"One session of {count:,} events in one burst", peaks | figures)


if __name__ == "__main__":
    main()
