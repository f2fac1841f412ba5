"""What the loop patterns remember of a session. Every collection here has a fixed bound."""

from typing import Any, Literal

import msgspec
from msgspec import field

from stallwatch.events import Waste

# The setting that an alarm is measured against.
Limit = Literal["repeats", "wait_seconds", "stalled_turns", "custom"]

# Six thirds must make two.
ROUNDING = 1e-6

MAX_CLUES = 10
_FORGOTTEN_BELOW = 0.35


class Mark(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A place in the session, with what had been spent before it."""

    seq: int
    ts: float
    turns: int
    tokens: int
    cost_usd: float


class Step(msgspec.Struct, array_like=True, gc=False):
    """A recent call. Its hashes are seeded by its agent, so siblings never match each other."""

    mark: Mark
    seed: int
    tool: str
    action: int
    outcome: int
    # A second hash of the outcome without its volatile parts, where that was worth computing.
    steady_outcome: int = 0
    response: int = 0
    # Thoughts and sleeps are looked through: they neither lengthen a cycle nor break it.
    is_aside: bool = False
    waits: bool = False
    changes_before: int = 0
    sightings: int = 1
    gist: str = ""


class Clue(msgspec.Struct, array_like=True, gc=False):
    """A step that counted towards a loop, as an alert shows it."""

    seq: int
    pattern: str
    weight: float
    tool: str | None
    action: str
    result: str
    signature: str
    repeat_of: int | None = None
    failed: bool = False
    ignored: tuple[str, ...] = ()


class Evidence(msgspec.Struct, omit_defaults=True):
    """Evidence of one kind. It builds with each step that brings nothing, and drains with news."""

    score: float = 0.0
    count: int = 0
    onset: Mark | None = None
    clues: list[Clue] = field(default_factory=list)

    def add(self, clue: Clue, onset: Mark) -> None:
        self.score += clue.weight
        self.count += 1
        self.onset = self.onset or onset
        self.clues = [*self.clues[-(MAX_CLUES - 1) :], clue]

    def drain(self, keep: float) -> None:
        self.score *= keep
        if self.onset and self.score < _FORGOTTEN_BELOW:
            self.score, self.count, self.onset, self.clues = 0.0, 0, None, []


class Gauge(msgspec.Struct, array_like=True):
    """The latest numbers that results of one shape have shown."""

    shape: int
    onset: Mark
    readings: list[list[float]] = field(default_factory=list)
    flat_readings: int = 0
    news: int = 0


class Talk(msgspec.Struct, omit_defaults=True):
    """An agent's messages."""

    evidence: Evidence = field(default_factory=Evidence)
    # What the latest message added, to take back if calls turn out to follow it.
    provisional: float = 0.0
    words: bytearray = field(default_factory=bytearray)
    recent: list[str] = field(default_factory=list)
    onset: Mark | None = None
    # How many user messages there had been at its latest message, and at the one before.
    replies: int = 0
    replies_before: int = 0
    news: int = 0


class Signals(msgspec.Struct, omit_defaults=True):
    """The harness's `progress` and `state`."""

    progress: float | None = None
    progress_onset: Mark | None = None
    slow_turns: int = 0
    states: list[int] = field(default_factory=list)
    state_texts: list[str] = field(default_factory=list)
    state_onset: Mark | None = None
    revisits: int = 0
    news: int = 0


class Alarm(msgspec.Struct, array_like=True):
    """How close an agent's latest step has brought it to a page, which comes at a `level` of 1."""

    level: float
    nudges: bool
    onset: Mark
    repeats: int
    # None where they are those of the agent's evidence about calls.
    clues: list[Clue] | None = None
    limit: Limit = "repeats"

    @property
    def pages(self) -> bool:
        return self.level >= 1 - ROUNDING


class Track(msgspec.Struct, omit_defaults=True):
    """One agent."""

    seed: int
    last_seq: int = 0
    calls: Evidence = field(default_factory=Evidence)
    gauges: list[Gauge] = field(default_factory=list)
    talk: Talk | None = None
    signals: Signals | None = None

    # The latest model response: where it began, what it said, and what its calls have weighed so far.
    response: Mark | None = None
    response_text: str = ""
    response_calls: int = 0
    response_weight: float = 0.0

    last_call_at: float = 0.0
    changes: int = 0
    others_news: int = 0
    counted_to: int = 0
    works_through_list: bool = False
    # The last tool that gave content, which paging can run off the end of.
    content_tool: str = ""
    # Seconds between informative calls, to tell a slow model from an agent that waits.
    pace: float = 0.0
    waiting_since: float | None = None
    wait_onset: Mark | None = None
    polls: int = 0

    call_alarm: Alarm | None = None
    turn_alarm: Alarm | None = None

    def slim(self) -> None:
        """Drop the texts and keep the counts, so that a session of many agents stays small."""
        self.response_text = self.response_text[:40]
        del self.calls.clues[:-1], self.gauges[:-1]
        if self.talk:
            del self.talk.evidence.clues[:-1], self.talk.recent[:], self.talk.words[:-160]
        if self.signals:
            self.signals.state_texts.clear()


class Suspicion(msgspec.Struct, kw_only=True):
    """A loop that an agent seems to be in."""

    pattern: str
    summary: str
    tools: list[str]
    repeats: int
    signature: str
    onset_seq: int
    onset_ts: float
    agent: str | None = None
    paged: bool = False
    spent: Waste = field(default_factory=Waste)
    steps: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


class Request(msgspec.Struct, omit_defaults=True):
    """What the user last asked for."""

    seq: int = -1
    text: str = ""
    previous_text: str = ""
    is_open_ended: bool = False
    replies: int = 0
    # Evidence that the user's "20 times" has excused so far.
    excused: float = 0.0
    calls: int = 0
    news: int = 0


class LoopMemory(msgspec.Struct, omit_defaults=True):
    """One session."""

    tracks: dict[str, Track] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    lines: bytearray = field(default_factory=bytearray)
    # The openings of recent informative results: where the items of a batch come from.
    context: str = ""
    request: Request = field(default_factory=Request)
    turns: int = 0
    tokens: int = 0
    cost_usd: float = 0.0
    has_turns: bool = False
    has_text: bool = False
    last_at: float = 0.0
    news: int = 0

    # From a page until the agent that caused it has made enough informative steps.
    is_looping: bool = False
    looping_seed: int = 0
    calm_steps: float = 0.0
    calm_steps_needed: int = 0
    custom: dict[str, dict[str, Any]] = field(default_factory=dict)
