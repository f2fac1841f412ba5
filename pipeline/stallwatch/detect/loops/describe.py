"""Turns an alarm into words and evidence for a person."""

from collections import Counter

from stallwatch.detect.loops.memory import Alarm, Clue, LoopMemory, Suspicion, Track
from stallwatch.events import Waste, stable_id
from stallwatch.events.times import format_duration

_SUMMARIES = {
    "exact_repeat": "Called {tools} {repeats} times with the same arguments and the same result.",
    "cycle": "Went round {cycle}, {repeats} times with the same results.",
    "near_duplicate": "Called {tools} {repeats} times with nearly the same arguments and learned nothing new.",
    "same_error": "Met the same error from {tools} {repeats} times: {result}",
    "nothing_new": "Made {repeats} calls of {tools} that showed nothing new.",
    "past_the_end": "Kept reading past the end with {tools}, {repeats} times.",
    "no_op": "Ran {repeats} commands that do nothing with {tools}.",
    "unreachable_target": "Tried {repeats} times and got no closer to the target; {tools} last said: {result}",
    "endless_poll": "Polled {tools} {repeats} times over {waited}, and the answer never changed: {result}",
    "same_tools": "Called {cycle} {repeats} times in a row.",
    "repeated_message": "Sent {repeats} messages that say nothing new: {action}",
    "repeated_question": "Asked the same question {repeats} times although it was answered: {action}",
    "announcing": "Announced an action {repeats} times without taking it: {action}",
    "empty_turns": "Gave {repeats} empty responses in a row.",
    "chanting": "Repeated one sentence {repeats} times within a message: {action}",
    "no_progress": "Reported too little progress for {repeats} turns ({action}).",
    "state_revisited": "Spent {repeats} turns in states that it had been in before: {action}",
}


def describe(memory: LoopMemory, track: Track, alarm: Alarm, agent: str | None) -> Suspicion:
    clues = alarm.clues or track.calls.clues
    pattern = main_pattern(clues)
    own = [clue for clue in clues if clue.pattern == pattern]
    # In a cycle the failing call is the cause, and its neighbours vary from session to session.
    telling = [clue for clue in own if clue.failed] or own
    tools = list(dict.fromkeys(clue.tool for clue in clues if clue.tool))
    sentence = _SUMMARIES.get(pattern, "{action}").format(
        tools=", ".join(dict.fromkeys(f"`{clue.tool}`" for clue in own)),
        cycle=_name_cycle(own),
        repeats=alarm.repeats,
        action=own[-1].action,
        waited=format_duration(memory.last_at - (track.waiting_since or memory.last_at)),
        result=telling[-1].result,
    )
    onset = alarm.onset
    return Suspicion(
        pattern=pattern,
        summary=f"{agent}: {sentence}" if agent else sentence,
        tools=tools,
        repeats=alarm.repeats,
        signature=stable_id(sorted({clue.signature for clue in telling}))[:16],
        onset_seq=onset.seq,
        onset_ts=onset.ts,
        agent=agent,
        paged=memory.is_looping and alarm.pages,
        spent=Waste(
            turns=memory.turns - onset.turns,
            tokens=memory.tokens - onset.tokens,
            cost_usd=round(memory.cost_usd - onset.cost_usd, 9),
        ),
        steps=[_step(clue) for clue in clues],
        ignored=sorted({kind for clue in clues for kind in clue.ignored}),
    )


def main_pattern(clues: list[Clue]) -> str:
    weights: Counter[str] = Counter()
    for clue in clues:
        weights[clue.pattern] += round(clue.weight * 100)
    return weights.most_common(1)[0][0]


def _name_cycle(clues: list[Clue]) -> str:
    steps = list(dict.fromkeys((clue.tool, clue.action) for clue in clues))
    if len({tool for tool, _ in steps}) == 1 and clues[0].pattern == "cycle":
        return f"the same few calls of `{steps[0][0]}`"
    return " → ".join(f"`{tool}`" for tool, _ in steps)


def _step(clue: Clue) -> dict[str, object]:
    if clue.tool is None:
        return {"seq": clue.seq, "tool": None, "text": clue.action}
    return {"seq": clue.seq, "tool": clue.tool, "args": clue.action, "result": clue.result, "repeat_of": clue.repeat_of}
