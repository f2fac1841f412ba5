"""How reading scales: a file, and one ten times as large, in each line-based format.

Each file holds short sessions one after another, so few are open at a time. It is read to events in a fresh
process. Time is that process's CPU time for the reading alone, beside `json.loads` on the same lines, and memory
is its peak resident size. The smaller file is already large enough to fill the readers' bounded memories.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.support import print_figures
from stallwatch.readers import ReadReport, read_files

STEPS = 10
Record = dict[str, Any]


def output(session: int, step: int) -> str:
    return f"line {step} of the report for customer {session}\n" * 8


def events(session: int) -> Iterator[Record]:
    common = {"session_id": f"s{session}", "ts": 1_794_787_200 + session}
    for step in range(STEPS):
        yield {**common, "type": "turn", "role": "assistant", "text": "Reading on.", "input_tokens": 900}
        yield {**common, "type": "tool_call", "tool": "read", "args": {"page": step}, "result": output(session, step)}
    yield {**common, "type": "session_end", "outcome": "completed"}


def claude_code(session: int) -> Iterator[Record]:
    common = {"sessionId": f"s{session}", "timestamp": "2026-11-16T00:00:00.000Z"}
    for step in range(STEPS):
        call = {"type": "tool_use", "id": f"c{step}", "name": "read", "input": {"page": step}}
        result = {"type": "tool_result", "tool_use_id": f"c{step}", "content": output(session, step)}
        yield {**common, "type": "assistant", "uuid": f"a{step}", "message": {"id": f"m{step}", "content": [call]}}
        yield {**common, "type": "user", "uuid": f"u{step}", "message": {"content": [result]}}


def spans(session: int) -> Iterator[Record]:
    def span(number: int, attributes: Record, parent: str | None = "ff") -> Record:
        start = 1_794_787_200 + 60 * session + number
        place = {"trace_id": f"{session + 1:032x}", "span_id": f"{number + 1:02x}", "parent_span_id": parent}
        return {**place, "start_time": start, "end_time": start + 0.5, "attributes": attributes}

    for step in range(STEPS):
        yield span(2 * step, {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 900})
        yield span(2 * step + 1, {"gen_ai.tool.name": "read", "gen_ai.tool.call.result": output(session, step)})
    yield {**span(2 * STEPS, {"gen_ai.operation.name": "invoke_agent"}, None), "span_id": "ff"}


FORMATS: dict[str, Callable[[int], Iterator[Record]]] = {"events": events, "claude-code": claude_code, "otel": spans}


def measure(path: Path) -> dict[str, float]:
    began, report = time.process_time(), ReadReport()
    count = sum(1 for _ in read_files([path], report))
    seconds = time.process_time() - began
    if report.dead_letters or not count:
        raise SystemExit(f"{path} was not read cleanly: {report}")
    began = time.process_time()
    with path.open("rb") as lines:
        for line in lines:
            json.loads(line)
    return {"events": count, "seconds": seconds, "json": time.process_time() - began, "peak": peak_mebibytes()}


def peak_mebibytes() -> float:
    # Not `ru_maxrss`, which a process inherits from the one that started it.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_afresh(path: Path, write: Callable[[int], Iterator[Record]], sessions: int) -> dict[str, float]:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for session in range(sessions) for record in write(session))
    command = [sys.executable, "-m", "benchmarks.readers", "--measure", str(path)]
    return {**json.loads(subprocess.check_output(command)), "size": path.stat().st_size / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="files too small to fill the readers' memories")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    sessions = 50 if options.quick else 1200
    with TemporaryDirectory() as folder:
        for name, write in FORMATS.items():
            small, large = (measure_afresh(Path(folder, name), write, count) for count in (sessions, 10 * sessions))
            figures = {
                "file, MiB": f"{small['size']:.1f} and {large['size']:.1f}",
                "peak memory, MiB": f"{small['peak']:.0f} and {large['peak']:.0f}",
                "time of the larger, in times the smaller's": large["seconds"] / small["seconds"],
                "events a second": f"{large['events'] / large['seconds']:,.0f}",
                "time, in times json.loads": large["seconds"] / large["json"],
            }
            print_figures(f"Reading {name}", figures)


if __name__ == "__main__":
    main()
