"""Turns an alarm into words and evidence for a person."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import field

from stallwatch.detect.loops.memory import Alarm, Clue, LoopMemory, Track
from stallwatch.detect.loops.text import NUMBER
from stallwatch.events import Waste, stable_id
from stallwatch.events.text import excerpt
from stallwatch.events.times import format_duration

_SHOWN_CHARS = 72
_SUMMARIES = {
    "exact_repeat": "Called {tools} {repeats} times with the same arguments and the same result.",
    "cycle": "Went round {cycle}, {repeats} times with the same results.",
    "near_duplicate": "Called {tools} {repeats} times with nearly the same arguments and learned nothing new.",
    "same_error": "Met the same error from {tools} {repeats} times: {result}",
    "nothing_new": "Made {repeats} calls of {tools} that showed little or nothing new.",
    "past_the_end": "Kept reading past the end with {tools}, {repeats} times.",
    "no_op": "Ran {repeats} commands that do nothing with {tools}.",
    "unreachable_target": "Tried {repeats} times and got no closer to the target; {tools} last said: {result}",
    "endless_poll": "Polled {tools} {repeats} times over {waited}, and the answer never changed: {result}",
    "same_tools": "Called {cycle} {repeats} times in a row.",
    "same_reasoning": "Called {tools} {repeats} times in nearly the same way and words. The results are not known.",
    "repeated_message": "Sent {repeats} messages that got nowhere: {action}",
    "repeated_question": "Asked the same question {repeats} times although it was answered: {action}",
    "announcing": "Announced an action {repeats} times without taking it: {action}",
    "empty_turns": "Gave {repeats} empty responses in a row.",
    "chanting": "Repeated one sentence {repeats} times within a message: {action}",
    "no_progress": "Reported too little progress for {repeats} turns ({action}).",
    "state_revisited": "Spent {repeats} turns in states that it had been in before: {action}",
}
_OF_EQUAL_CALLS = ("exact_repeat", "cycle")
OF_MESSAGES = ("repeated_message", "repeated_question", "announcing", "empty_turns")


class Suspicion(msgspec.Struct, kw_only=True):
    """A loop that an agent seems to be in."""

    pattern: str
    summary: str
    tools: list[str]
    repeats: int
    signature: str
    onset_seq: int
    onset_step: int
    onset_ts: float
    agent: str | None = None
    paged: bool = False
    spent: Waste = field(default_factory=Waste)
    steps: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


def clues_of(memory: LoopMemory, track: Track, alarm: Alarm) -> list[Clue]:
    own = [clue for clue in memory.clues if clue.seed == track.seed and clue.step >= alarm.onset.step]
    if alarm.of_calls:
        return [clue for clue in own if clue.tool]
    if alarm.pattern:
        return [clue for clue in own if clue.pattern == alarm.pattern][-1:]
    return [clue for clue in own if clue.pattern in OF_MESSAGES]


def pattern_of(memory: LoopMemory, track: Track, alarm: Alarm) -> str:
    if alarm.pattern:
        return alarm.pattern
    weights: Counter[str] = Counter()
    for clue in (clues := clues_of(memory, track, alarm)):
        weights[clue.pattern] += round(clue.weight * 100)
    pattern = weights.most_common(1)[0][0]
    # A call that has come only twice is not what the alarm is about.
    return (
        "nothing_new" if pattern in _OF_EQUAL_CALLS and _sightings(clues, pattern) < 3 and len(weights) > 1 else pattern
    )


def _sightings(clues: list[Clue], pattern: str) -> int:
    return max(clue.sightings for clue in clues if clue.pattern == pattern)


def describe(memory: LoopMemory, track: Track, alarm: Alarm, agent: str | None) -> Suspicion:
    clues, pattern = clues_of(memory, track, alarm), pattern_of(memory, track, alarm)
    own = [clue for clue in clues if pattern in (clue.pattern, "nothing_new")] or clues
    repeats = (
        max(_sightings(own, pattern), 2) if pattern in _OF_EQUAL_CALLS and own[-1].sightings > 1 else alarm.repeats
    )
    if pattern == "same_tools":
        clues = own = [
            Clue(s.mark.seq, s.mark.step, s.seed, pattern, 0, s.tool, s.gist)
            for s in memory.steps
            if s.seed == track.seed
        ]
        clues = own = own[-alarm.period :]
    # In a cycle the failing call is the cause, and its neighbours vary from session to session.
    telling = [clue for clue in own if clue.failed] or own
    sentence = _SUMMARIES.get(pattern, "{action}").format(
        tools=", ".join(dict.fromkeys(f"`{clue.tool}`" for clue in own)),
        cycle=_name_cycle(own),
        repeats=repeats,
        action=excerpt(own[-1].action, 100 if pattern in _SUMMARIES else 300),
        waited=format_duration(memory.last_at - alarm.onset.ts),
        result=excerpt(telling[-1].result, _SHOWN_CHARS),
    )
    onset = alarm.onset
    return Suspicion(
        pattern=pattern,
        summary=f"{agent}: {sentence}" if agent else sentence,
        tools=list(dict.fromkeys(clue.tool for clue in clues if clue.tool)),
        repeats=repeats,
        signature=stable_id(sorted({_signature(clue) for clue in telling}))[:16],
        onset_seq=onset.seq,
        onset_step=onset.step,
        onset_ts=onset.ts,
        agent=agent,
        paged=track.loop_seq is not None and alarm.pages,
        spent=track.spent.minus(onset.spent),
        steps=[_step(clue) for clue in clues],
        ignored=sorted({kind for clue in clues for kind in clue.ignored}),
    )


def _signature(clue: Clue) -> str:
    if clue.tool:
        return f"{clue.tool} {clue.signature}"
    is_quoted = clue.pattern in _SUMMARIES and clue.pattern != "no_progress"
    return f"{clue.pattern} {NUMBER.sub('', clue.action[:100].lower()) if is_quoted else ''}"


def _name_cycle(clues: list[Clue]) -> str:
    steps = list(dict.fromkeys((clue.tool, clue.action) for clue in clues))
    if len({tool for tool, _ in steps}) == 1 and clues[0].pattern == "cycle":
        return f"the same few calls of `{steps[0][0]}`"
    return " → ".join(f"`{tool}`" for tool, _ in steps)


def _step(clue: Clue) -> dict[str, object]:
    place = {"seq": clue.seq, "step": clue.step, "tool": clue.tool}
    if clue.tool is None:
        return {**place, "text": excerpt(clue.action, 100)}
    args, result = excerpt(clue.action, _SHOWN_CHARS), excerpt(clue.result, _SHOWN_CHARS)
    return {**place, "args": args, "result": result, "failed": clue.failed, "repeat_of": clue.repeat_of}
