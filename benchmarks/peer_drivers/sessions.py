"""What the drivers share. Standard library only, since it is imported in every peer's environment."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

RawEvent = dict[str, Any]


class Stopwatch:
    """Adds up the CPU time of its `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._started_at = time.process_time()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.process_time() - self._started_at


def calls_by_agent(events: list[RawEvent]) -> Iterable[list[RawEvent]]:
    """The peers know nothing of sub-agents, so each agent gets a detector of its own, as a user would give it."""
    calls = defaultdict(list)
    for event in events:
        if event["type"] == "tool_call":
            calls[event.get("agent")].append(event)
    return calls.values()


def result_text(call: RawEvent) -> str | None:
    result = call.get("result")
    return result if result is None or isinstance(result, str) else json.dumps(result)
