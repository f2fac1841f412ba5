"""agentloopguard-sdk: `LoopGuard().session().record` on every tool call. An alarm is a `LoopDetectedError`.

It is told no model or tokens. Its limit of $2 a minute reads the wall clock, so a fast replay would trip it unfairly.
"""

from collections.abc import Iterator

from agentloopguard import LoopDetectedError, LoopGuard

from benchmarks.peer_drivers.sessions import RawEvent, Stopwatch, calls_by_agent, result_text


def alarms(events: list[RawEvent], stopwatch: Stopwatch) -> Iterator[int]:
    for calls in calls_by_agent(events):
        with LoopGuard().session() as session:
            for call in calls:
                step = {"tool_name": call["tool"], "output": result_text(call)}
                if "args" in call:
                    step["tool_args"] = call["args"]
                try:
                    with stopwatch:
                        session.record(step)
                except LoopDetectedError:
                    yield call["seq"]
