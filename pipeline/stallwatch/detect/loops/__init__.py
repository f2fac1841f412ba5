"""Loop patterns: whether an agent repeats itself while learning and changing nothing."""

from typing import Any

import msgspec

from stallwatch.config.detection import Rules
from stallwatch.events import ToolCall, Turn, Waste, stable_id
from stallwatch.events.values import as_text


class Suspicion(msgspec.Struct, kw_only=True):
    """A loop that an agent seems to be in."""

    pattern: str
    summary: str
    tools: list[str]
    repeats: int
    signature: str
    onset_seq: int
    agent: str | None = None
    paged: bool = False
    spent: Waste = msgspec.field(default_factory=Waste)
    steps: list[dict[str, Any]] = msgspec.field(default_factory=list)
    ignored: list[str] = msgspec.field(default_factory=list)


class LoopMemory(msgspec.Struct):
    action: str = ""
    step: str = ""
    tool: str = ""
    seqs: list[int] = msgspec.field(default_factory=list)
    is_looping: bool = False


class LoopWatch:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def observe(
        self, memory: LoopMemory, event: Turn | ToolCall, seq: int, ts: float, waste: Waste
    ) -> Suspicion | None:
        if not isinstance(event, ToolCall):
            return None
        action = stable_id(event.tool, as_text(event.args))
        step = stable_id(action, as_text(event.result))
        blocked = as_text(event.result).startswith("[stallwatch]") and action == memory.action
        if step != memory.step and not blocked:
            memory.action, memory.step, memory.tool, memory.seqs, memory.is_looping = (
                action,
                step,
                event.tool,
                [],
                False,
            )
        memory.seqs = [*memory.seqs[:20], seq]
        waste.turns += memory.is_looping
        if len(memory.seqs) >= self.rules.repeats and not memory.is_looping:
            memory.is_looping = True
            return self.suspicion(memory, event.agent)
        return None

    def suspicion(self, memory: LoopMemory, agent: str | None) -> Suspicion | None:
        if len(memory.seqs) < 3:
            return None
        return Suspicion(
            pattern="exact_repeat",
            summary=f"`{memory.tool}` was called {len(memory.seqs)} times with the same result.",
            tools=[memory.tool],
            repeats=len(memory.seqs),
            signature=memory.step[:16],
            onset_seq=memory.seqs[0],
            paged=memory.is_looping,
            spent=Waste(turns=len(memory.seqs)),
            steps=[{"seq": seq, "tool": memory.tool} for seq in memory.seqs],
        )

    def futile_retry(self, memory: LoopMemory, agent: str | None, tool: str, args: Any) -> Suspicion | None:
        return self.suspicion(memory, agent) if stable_id(tool, as_text(args)) == memory.action else None
