"""What loop detection remembers of a session. Every collection here has a fixed bound.

This is a cache: a stored memory of another `REVISION` is dropped, and detection starts afresh.
"""

from typing import Any, Literal

import msgspec
from msgspec import field

from stallwatch.detect.loops.framing import Boilerplate, EdgeLine, Frame
from stallwatch.detect.loops.hints import QUESTION
from stallwatch.detect.loops.noise import Commentary, Tags
from stallwatch.detect.loops.signals import Snapshot
from stallwatch.events import Waste

# Raise this with any change to what is remembered here or to how it is hashed.
REVISION = 7

# The setting that an alarm is measured against.
Limit = Literal["repeats", "wait_seconds", "stalled_turns", "custom"]

# The hash of arguments or a result that are not known. It matches nothing.
UNKNOWN = 0

# Steps that keep their texts for a fuzzy comparison, and hashes of lines that are remembered.
COMPARED_STEPS = 6
MAX_LINES = 1024

NO_MEANS = [0.0, 0.0, 0.0]

# After this much quiet the agent was woken, by a person or a schedule, and did not drive a repeat itself.
WOKEN_AFTER_SECONDS = 120.0


class Mark(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A place in the session, with what its agent had spent before it. Only `step` is sure to rise."""

    seq: int
    step: int
    ts: float
    spent: Waste


class Step(msgspec.Struct, array_like=True, gc=False):
    """A recent call, as hashes."""

    mark: Mark
    # Stands for the agent, so that siblings never match each other.
    seed: int
    tool: str
    # The step of the model response that made it.
    response: int
    action: int = UNKNOWN
    # The action without its numbers and ids.
    template: int = UNKNOWN
    # The result as it came, without its noise, and without its numbers too.
    exact: int = UNKNOWN
    steady: int = UNKNOWN
    wording: int = UNKNOWN
    # `news` showed something new, `change` was a new action that was accepted, and an `aside` is a note or a sleep.
    kind: Literal["news", "change", "remark", "aside", "repeat", "stale"] = "stale"
    failed: bool = False
    waits: bool = False
    has_content: bool = False
    echoes_call: bool = False
    # The 3 of a result that says "3 of 9".
    count: int = 0
    # From `actions.Variation`.
    slot: int = UNKNOWN
    is_listed: bool = False
    is_one_more: bool = False
    # How often this call has had this result, and how far that counts as one failure that nothing mends.
    sightings: int = 1
    strikes: float = 0.0
    # The ends of the arguments and of the result, kept for the last few calls only.
    gist: str = ""
    answer: str = ""


class Clue(msgspec.Struct, array_like=True, gc=False):
    """A step that counted towards a loop, as an alert shows it."""

    seq: int
    step: int
    seed: int
    pattern: str
    weight: float
    tool: str | None
    action: str
    result: str = ""
    signature: int = 0
    repeat_of: int | None = None
    sightings: int = 1
    failed: bool = False
    ignored: tuple[str, ...] = ()


class Evidence(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Builds with each step that brings nothing and drains with news. `score` is counted in repeats."""

    score: float = 0.0
    count: int = 0
    onset: Mark | None = None


class Alarm(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """How close a step has brought its agent to a page, which comes at a `level` of 1."""

    level: float
    nudges: bool
    onset: Mark
    repeats: int
    of_calls: bool
    # None where it is the pattern that weighs most among the clues.
    pattern: str | None = None
    limit: Limit = "repeats"
    # For a cycle of tool names, its length.
    period: int = 0

    @property
    def pages(self) -> bool:
        # A sum of thirds can fall just short of a whole.
        return self.level >= 1 - 1e-6


class Gauge(msgspec.Struct, array_like=True, frozen=True):
    """The numbers in results of one wording: each one's latest and lowest value, net movement and total movement."""

    key: int
    # How many calls its agent had made at the latest reading.
    calls: int
    values: list[float]
    lowest: list[float]
    net: list[float] = []
    path: list[float] = []


class Wait(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Polls that have brought no change."""

    onset: Mark
    polls: int = 1
    seconds: float = 0.0


class Talk(msgspec.Struct, omit_defaults=True):
    """An agent's messages since its last informative call."""

    onset: Mark
    evidence: Evidence = Evidence()
    # The evidence with the latest message counted, which holds unless calls turn out to follow it.
    provisional: Evidence | None = None
    provisional_replies: int = 0
    recent: list[str] = field(default_factory=list)
    # The session's counts of user messages and of news, at the agent's latest message.
    replies: int = 0
    news: int = 0


class Signals(msgspec.Struct, omit_defaults=True):
    """The harness's `progress` and `state`."""

    progress: float | None = None
    progress_onset: Mark | None = None
    slow_turns: int = 0
    states: list[Snapshot] = field(default_factory=list)
    state_onset: Mark | None = None
    revisits: int = 0


class Track(msgspec.Struct, omit_defaults=True):
    """One agent."""

    seed: int
    first_step: int = 0
    last_step: int = 0
    calls: int = 0
    spent: Waste = Waste()
    # Calls up to here belong to an earlier request or loop, and making one again is no repeat.
    since: int = 0

    # The latest model response: where it began, what it said, and how many calls it has made.
    response: Mark | None = None
    response_text: str = ""
    response_calls: int = 0
    # How many it asked for, if it said so. Senders in two processes can deliver a call and the next turn swapped.
    asked_calls: int | None = None

    evidence: Evidence = Evidence()
    # Calls that were known, with answers in known words, since anything was new.
    familiar: Evidence = Evidence()
    # From `score.Judgement`.
    run: float = 0.0
    # For calls without results: `signals.count_matches`.
    matches: list[int] = field(default_factory=list)
    talk: Talk | None = None
    signals: Signals | None = None
    wait: Wait | None = None
    call_alarm: Alarm | None = None
    turn_alarm: Alarm | None = None

    # The ends of its last few longer messages.
    openings: list[str] = field(default_factory=list)
    closings: list[str] = field(default_factory=list)
    # The running means of `calls.Measures`.
    means: list[float] = field(default_factory=NO_MEANS.copy)
    last_call_at: float = 0.0
    last_gap: float = 0.0
    # The usual seconds between informative calls, which tells a slow model from an agent that waits.
    pace: float | None = None
    # The session's count of news at the agent's latest call.
    news: int = 0
    counted_to: int = 0

    # The loop that the agent is in, by the `seq` at which it reached the threshold.
    loop_seq: int | None = None
    # What it had spent when it last did something useful or was last charged to its loop.
    charged: Mark | None = None
    informative_steps: float = 0.0
    steps_needed: int = 0

    @property
    def open_response(self) -> Mark | None:
        """The response that the next call belongs to, unless all of its calls have come."""
        return None if self.asked_calls and self.response_calls >= self.asked_calls else self.response


class Request(msgspec.Struct, omit_defaults=True):
    """What the user last asked for, and what the agent has done about it."""

    text: str = ""
    previous_text: str = ""
    replies: int = 0
    step: int = 0
    # The agent's answer to the message before, and its latest message without a call since.
    answer: str = ""
    said: str = ""
    has_same_answer: bool = False
    # The latest user message was a notice that came before, or one more summary of the same lap.
    is_repeat: bool = False
    follows_answer: bool = False
    fills_a_slot: bool = False
    calls: int = 0
    news: int = 0


class LoopMemory(msgspec.Struct, omit_defaults=True):
    """One session."""

    tracks: dict[str, Track] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    clues: list[Clue] = field(default_factory=list)
    gauges: list[Gauge] = field(default_factory=list)
    # Hashes of the lines of results, and of the words of messages, oldest first.
    lines: bytearray = field(default_factory=bytearray)
    words: bytearray = field(default_factory=bytearray)
    # The openings of recent informative results, which is where the items of a batch come from.
    context: str = ""
    # The ends of recent results that brought nothing. An id from there is no item of a batch.
    handed_out: str = ""
    frame: Frame = Frame()
    edges: tuple[EdgeLine | None, ...] = ()
    boilerplate: Boilerplate = field(default_factory=Boilerplate)
    tags: Tags = field(default_factory=Tags)
    commentary: Commentary = Commentary()
    request: Request = field(default_factory=Request)
    has_turns: bool = False
    has_text: bool = False
    last_at: float = 0.0
    news: int = 0
    # The latest step's agent has evidence that is worth a nudge.
    is_near_a_page: bool = False
    custom: dict[str, dict[str, Any]] = field(default_factory=dict)

    def halved(self) -> "LoopMemory":
        """A copy with the older half of each collection left out."""
        latest = sorted(self.tracks, key=lambda name: self.tracks[name].last_step)[len(self.tracks) // 2 :]
        return msgspec.structs.replace(
            self,
            tracks={name: self.tracks[name] for name in latest},
            steps=self.steps[len(self.steps) // 2 :],
            lines=self.lines[len(self.lines) // 8 * 4 :],
            context=self.context[len(self.context) // 2 :],
        )

    def may_go_on_after(self, quiet_seconds: float) -> bool:
        """Whether what comes after this much quiet belongs with what came before, as the answer to a question does."""
        answers = (track.response_text for track in self.tracks.values() if not track.response_calls)
        return quiet_seconds < WOKEN_AFTER_SECONDS or any(map(QUESTION.search, answers))

    @property
    def is_looping(self) -> bool:
        return any(track.loop_seq is not None for track in self.tracks.values())
