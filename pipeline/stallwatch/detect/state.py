"""All that detection remembers of one session, in two parts.

The ledger (what was seen, spent, decided and raised) is versioned and migrated. The loop memory is a cache of recent
steps: one that another revision of the detector wrote, or that cannot be read, starts afresh.
"""

import zlib
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import field

from stallwatch.detect.loops import LoopMemory
from stallwatch.detect.loops.memory import REVISION
from stallwatch.errors import InputError, NewerDataError
from stallwatch.events import UNKNOWN, Budget, Loop, Outcome, Recovery, Replay, SessionSummary, Usage, Waste

STATE_VERSION = 2
MAX_LOOPS = 16
MAX_STATE_BYTES = 16 * 1024
_HALVINGS = 3


class SessionState(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A field may be added with a default. Any other change needs a new `STATE_VERSION` and a migration."""

    session_id: str
    revision: int = 0
    task_type: str = UNKNOWN
    labels: dict[str, str] = field(default_factory=dict)
    budget: Budget | None = None

    # For `numbering`.
    seen: list[int] = field(default_factory=list)
    gaps_closed_below: int = 0
    restarts: int = 0
    restart_times: list[float] = field(default_factory=list)
    last_start_at: float = 0.0
    last_unused_at: float = 0.0
    dedup_keys: list[int] = field(default_factory=list)

    # Event time, which is the agent's clock.
    started_at: float = 0.0
    last_event_at: float = 0.0
    # The part of that time in which the agent waited for a person, and whether the gap to the next event is such.
    waited_seconds: float = 0.0
    is_waiting: bool = False
    # The host's clock. Silence is measured on it, since an agent's clock can be years off.
    last_heard_at: float = 0.0
    # The host's note of how the latest event came. Detection does not read it.
    replay: Replay | None = None

    events: int = 0
    unused_events: int = 0
    # As `events.steps` counts them. While the latest step is a response without a call, the name of its agent.
    steps: int = 0
    responding: str | None = None
    assistant_turns: int = 0
    tool_calls: int = 0
    retries: int = 0
    tokens: int = 0
    cost_usd: float = 0.0
    unpriced_tokens: int = 0
    costed_turns: int = 0
    calls_without_args: int = 0
    calls_without_results: int = 0
    calls_by_tool: dict[str, int] = field(default_factory=dict)
    last_failed_tool: str | None = None
    latest_text: str = ""
    latest_result: str = ""
    agents_move: bool = False

    requests: int = 1
    asked_step: int = 0
    # The agent has taken a step in this request.
    has_worked: bool = False
    longest_request: Usage | None = None
    # Its own usage where the request began or was resumed, and where the session was last reopened.
    length_from: Usage | None = None
    budget_from: Usage | None = None
    is_budget_extended: bool = False

    # Paused or stopped by a decision, so that its silence is expected.
    held: bool = False
    held_by_policy: bool = False
    last_decision_at: float = 0.0
    # A resume starts a new round, in which each P2 can be raised again.
    resumes: int = 0
    raised: list[str] = field(default_factory=list)
    # The signatures of loops that a person says are none.
    spared: list[str] = field(default_factory=list)
    is_nudged: bool = False
    after_nudges: Recovery = Recovery()
    after_resumes: Recovery = Recovery()
    steps_since_nudge: int = 0

    suspended: bool = False
    ended: bool = False
    expired: bool = False
    outcome: Outcome | None = None
    result: str | None = None
    stuck: bool = False
    budget_exhausted: bool = False
    loops: list[Loop] = field(default_factory=list)
    # The sum of the loops that are too old to be listed.
    earlier_waste: Waste = field(default_factory=Waste)
    memory: LoopMemory | None = None
    # The same, encoded, between `pack` and `unpack`. It is never stored in this form.
    packed_memory: bytes = b""

    def pack(self) -> None:
        """Keep the loop memory encoded, which takes far less space, until the next event."""
        # A summary asks the memory whether the session is looping.
        if self.memory and self.is_open and not self.memory.is_looping:
            self.memory, self.packed_memory = None, _encode(self.memory)

    def unpack(self) -> None:
        if self.packed_memory:
            self.memory, self.packed_memory = _decode_memory(self.packed_memory), b""

    @property
    def waste(self) -> Waste:
        return self.earlier_waste.plus(self.loops)

    @property
    def last_seq(self) -> int:
        """The highest `seq` so far, or -1."""
        return self.seen[-1] - 1 if self.seen else -1

    @property
    def turns(self) -> int:
        return self.assistant_turns or self.tool_calls

    @property
    def seconds(self) -> float:
        return self.last_event_at - self.started_at

    @property
    def own_seconds(self) -> float:
        """Its time without the waits for a person."""
        return self.last_event_at - self.started_at - self.waited_seconds

    @property
    def is_open(self) -> bool:
        return not (self.ended or self.expired)

    def usage(self) -> Usage:
        return Usage(
            turns=self.turns,
            tool_calls=self.tool_calls,
            retries=self.retries,
            seconds=round(self.seconds, 3),
            tokens=self.tokens,
            cost_usd=round(self.cost_usd, 9),
            unpriced_tokens=self.unpriced_tokens,
        )

    def own_usage(self) -> Usage:
        return msgspec.structs.replace(self.usage(), seconds=self.own_seconds)

    def spent(self, kind: str) -> float:
        """How much of one of a budget's kinds counts against the budget."""
        return self._since(self.budget_from, kind)

    def length(self, kind: str) -> float:
        """The turns, tool calls or seconds of the current request."""
        return self._since(self.length_from, kind)

    def _since(self, start: Usage | None, kind: str) -> float:
        total: float = self.own_seconds if kind == "seconds" else getattr(self, kind)
        return max(total - getattr(start, kind), 0) if start else total

    def longest_so_far(self) -> Usage:
        before = self.longest_request or Usage()
        return Usage(
            turns=max(before.turns, int(self.length("turns"))),
            tool_calls=max(before.tool_calls, int(self.length("tool_calls"))),
            seconds=max(before.seconds, round(self.length("seconds"), 3)),
        )

    def summary(self) -> SessionSummary:
        return SessionSummary(
            session_id=self.session_id,
            revision=self.revision,
            task_type=self.task_type,
            labels=self.labels,
            budget=self.budget,
            started_at=self.started_at,
            last_event_at=self.last_event_at,
            events=self.events,
            usage=self.usage(),
            calls_by_tool=dict(self.calls_by_tool),
            requests=self.requests,
            asked_step=self.asked_step,
            longest_request=self.longest_so_far(),
            costed_turns=self.costed_turns,
            calls_without_args=self.calls_without_args,
            calls_without_results=self.calls_without_results,
            unused_events=self.unused_events,
            nudges=self.after_nudges,
            resumes=self.after_resumes,
            suspended=self.suspended,
            ended=self.ended,
            expired=self.expired,
            outcome=self.outcome,
            result=self.result,
            stuck=self.stuck,
            looping=self.memory is not None and self.memory.is_looping and not self.ended,
            budget_exhausted=self.budget_exhausted,
            waste=self.waste,
            loops=[msgspec.structs.replace(loop) for loop in self.loops],
            replay=self.replay,
        )


class _Stored(msgspec.Struct, array_like=True):
    ledger: SessionState
    memory_revision: int
    memory: bytes
    is_compressed: bool


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Stored).decode
_decode_memory = msgspec.msgpack.Decoder(LoopMemory | None).decode


def encode_state(state: SessionState) -> bytes:
    """One byte of version, then MessagePack. A memory that would pass the limit is compressed, and then cut."""
    ledger = msgspec.Raw(_encode(msgspec.structs.replace(state, memory=None, packed_memory=b"")))
    room, data = MAX_STATE_BYTES - len(ledger) - 16, state.packed_memory or _encode(state.memory)
    is_compressed = False
    if len(data) > room and (memory := state.memory or _decode_memory(data)):
        is_compressed = True
        for _ in range(_HALVINGS + 1):
            if len(data := zlib.compress(_encode(memory), 1)) <= room:
                break
            memory = memory.halved()
    return bytes([STATE_VERSION]) + _encode((ledger, REVISION, data, is_compressed))


def decode_state(data: bytes) -> SessionState:
    if data and data[0] > STATE_VERSION:
        raise NewerDataError("a session's stored state", data[0], STATE_VERSION)
    try:
        if data[:1] == b"\x01":
            return _from_version_1(msgspec.msgpack.decode(data[1:], type=dict[str, Any]))
        stored = _decode(memoryview(data)[1:])
    except msgspec.DecodeError as error:
        raise InputError(f"a session's stored state is damaged: {error}") from None
    if stored.memory_revision == REVISION:
        with suppress(msgspec.DecodeError, zlib.error):
            stored.ledger.memory = _decode_memory(
                zlib.decompress(stored.memory) if stored.is_compressed else stored.memory
            )
    return stored.ledger


def _from_version_1(fields: dict[str, Any]) -> SessionState:
    """There, `loops` was the loop memory, `waste` a sum without records, and a session one request."""
    fields.pop("loops", None)
    fields["earlier_waste"] = fields.pop("waste", {})
    fields["length_from"] = fields.pop("usage_at_resume", None)
    state = msgspec.convert(fields, SessionState)
    state.steps, state.has_worked, state.is_waiting = max(state.turns, state.tool_calls), state.turns > 0, state.ended
    state.costed_turns = state.assistant_turns if state.cost_usd else 0
    state.unpriced_tokens = 0 if state.cost_usd else state.tokens
    return state
