"""agent-loop-guard: `LoopGuard().check` on every tool call, with its output so that all four strategies run.

An alarm is `Decision.is_loop`, that is STOP or ESCALATE, not a warning.
"""

from collections.abc import Iterator

from loop_guard import LoopGuard

from benchmarks.peer_drivers.sessions import RawEvent, Stopwatch, calls_by_agent, result_text


def alarms(events: list[RawEvent], stopwatch: Stopwatch) -> Iterator[int]:
    for calls in calls_by_agent(events):
        guard = LoopGuard()
        for call in calls:
            tool, args, output = call["tool"], call.get("args"), result_text(call)
            with stopwatch:
                decision = guard.check(tool=tool, args=args, output=output)
            if decision.is_loop:
                yield call["seq"]
