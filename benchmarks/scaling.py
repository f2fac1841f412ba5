"""Whether detection's time grows linearly, and its state not at all, with the length and number of sessions.

The steps are the corpus's, taken in order and given to sessions of the stated length. Time is CPU time in the core.
"""

import argparse
import time
from itertools import cycle, islice

from msgspec.structs import replace

from benchmarks.support import corpus_lines, print_figures
from stallwatch.detect import Detector, SessionTracker, encode_state
from stallwatch.events import ToolCall, Turn, decode_event


def measure(steps: list[Turn | ToolCall], sessions: int, length: int) -> str:
    tracker = SessionTracker(Detector())
    events = [
        replace(step, session_id=f"s{at // length}", seq=at % length, ts=1.8e9 + at)
        for at, step in enumerate(islice(cycle(steps), sessions * length))
    ]
    started = time.process_time()
    for event in events:
        tracker.observe(event, 0.0)
    microseconds = (time.process_time() - started) / len(events) * 1e6
    largest = max(len(encode_state(state)) for state in tracker.sessions.values())
    return f"{microseconds:.0f} µs per event, largest state {largest / 1024:.1f} KB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    length = 1000 if parser.parse_args().quick else 10_000
    events = map(decode_event, corpus_lines())
    # Every size reads the same steps, over again where it needs more, so that only length and number differ.
    steps = [event for event in events if isinstance(event, Turn | ToolCall) and event.agent is None]
    steps = [step for start in range(0, len(steps), len(steps) // 50) for step in steps[start : start + length // 50]]
    sizes = [(1, length), (1, 10 * length), (length // 50, 50), (length // 5, 50)]
    print_figures(
        "Detection as sessions grow",
        {f"{sessions:,} of {events:,} events": measure(steps, sessions, events) for sessions, events in sizes},
    )


if __name__ == "__main__":
    main()
