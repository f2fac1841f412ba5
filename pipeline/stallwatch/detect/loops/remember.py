"""The only stage that writes: it keeps what was measured and scored, within bounds, and the record of each loop."""

from typing import Any

from msgspec.structs import asdict, astuple, replace

from stallwatch.detect.loops import hints, noise, signals
from stallwatch.detect.loops.calls import CLOSING_CHARS, OPENING_CHARS, SHORTEST_REASONING, Call
from stallwatch.detect.loops.describe import OF_MESSAGES, Suspicion
from stallwatch.detect.loops.memory import (
    COMPARED_STEPS,
    MAX_LINES,
    NO_MEANS,
    Alarm,
    Clue,
    Evidence,
    LoopMemory,
    Mark,
    Signals,
    Talk,
    Track,
)
from stallwatch.detect.loops.messages import ANSWER_CHARS, KEPT_CHARS, Message, Reply, measure_message
from stallwatch.detect.loops.score import Judgement, Tally
from stallwatch.detect.loops.text import both_ends, hash_text, is_unknown, skeleton
from stallwatch.events import Loop, Turn, Waste

_MAX_AGENTS = 24
_AGENTS_IN_FULL = 2
_MAX_STEPS = 32
_MAX_CLUES = 10
_MAX_GAUGES = 4
_MAX_WORDS = 256
_MAX_MESSAGES = 3
_MAX_REASONING = 4
_MAX_STATES = 12
_STATES_IN_FULL = 3
_HASH_BYTES = 4
_CONTEXT_CHARS = 1200
_CONTEXT_PER_RESULT = 800
_HANDED_OUT_CHARS = 500
_CLUE_CHARS = 80
_VERY_SIMILAR = 0.9

# A loop is over after this many informative steps. One that outlasted news all along takes more.
_STEPS_OUT_OF_A_LOOP = 3
_STEPS_OUT_OF_A_LONG_LOOP = 12
# The agent that looped may never act again, so the others' progress ends its loop too, slowly.
_STEP_OF_ANOTHER_AGENT = 0.1


def agent(memory: LoopMemory, name: str, step: int) -> Track:
    tracks = memory.tracks
    track = tracks.get(name)
    if track is None:
        if len(tracks) >= _MAX_AGENTS:
            del tracks[min(tracks, key=lambda known: tracks[known].last_step)]
        track = tracks[name] = Track(hash_text(name), step, news=memory.news)
    track.last_step = step
    if len(tracks) > _AGENTS_IN_FULL:
        _drop_texts(sorted(tracks.values(), key=lambda known: known.last_step)[-_AGENTS_IN_FULL - 1])
    return track


def _drop_texts(track: Track) -> None:
    """Keep only the counts, so that a session of many agents stays small."""
    track.response_text, track.openings, track.closings = track.response_text[:40], [], []
    if track.talk:
        track.talk.recent = []
    if track.signals:
        track.signals.states = [signals.Snapshot(known.whole) for known in track.signals.states]


def _keep_latest(known: bytearray, hashes: list[bytes], count: int) -> None:
    known += b"".join(hashes)
    del known[: -count * _HASH_BYTES]


def clue(memory: LoopMemory, track: Track, mark: Mark, pattern: str, text: str, weight: float = 1.0) -> None:
    found = Clue(mark.seq, mark.step, track.seed, pattern, weight, None, text[:300])
    memory.clues = [*memory.clues[1 - _MAX_CLUES :], found]


# Calls


def call(call: Call, judgement: Judgement, tally: Tally) -> None:
    memory, track, step = call.memory, call.track, call.step
    _count_call(memory, track)
    _keep_step(call)
    is_informative = step.kind in ("news", "change")
    gain = tally.evidence.score - track.evidence.score
    step.strikes, step.waits = tally.strikes, step.waits or judgement.waits
    track.evidence, track.wait, track.run, track.matches = tally.evidence, tally.wait, judgement.run, tally.matches
    track.familiar = tally.familiar
    # A note, or a further call of a response that has been weighed, leaves the alarm as it is.
    if tally.alarm or judgement.pattern or judgement.keep < 1:
        track.call_alarm = tally.alarm
    if tally.alarm:
        _keep_clue(call, judgement.pattern or tally.alarm.pattern or "", max(judgement.weight, gain))
    if is_informative:
        memory.news += 1
        memory.request.news += 1
        track.talk = None
    if step.kind == "news" and track.last_call_at:
        track.pace = call.gap if track.pace is None else track.pace + (call.gap - track.pace) / 3
    if step.kind != "aside":
        track.means = call.means
    if call.same and track.response_text:
        track.counted_to = max(track.counted_to, hints.count_off(track.response_text))
    track.last_call_at, track.last_gap, track.news = step.mark.ts, call.gap, memory.news


def exempt_call(memory: LoopMemory, track: Track) -> None:
    _count_call(memory, track)
    track.talk = track.call_alarm = None


def _count_call(memory: LoopMemory, track: Track) -> None:
    if not memory.has_turns:
        track.spent = replace(track.spent, turns=track.spent.turns + 1)
    track.calls += 1
    track.response_calls += 1
    memory.request.calls += 1
    if track.talk and track.talk.provisional and track.response:
        # The message before this call was no idle talk.
        track.talk.provisional = None
        memory.clues = [
            known
            for known in memory.clues
            if known.tool or known.seq != track.response.seq or known.pattern not in OF_MESSAGES
        ]
    if track.turn_alarm and track.turn_alarm.limit != "stalled_turns":
        track.turn_alarm = None


def _keep_step(call: Call) -> None:
    memory, step, result = call.memory, call.step, call.result
    memory.tags = call.action.tags
    if (arguments := call.action.arguments) is not None:
        memory.commentary = memory.commentary.take(step.tool, arguments, is_news=step.kind == "news")
    memory.steps.append(step)
    if len(memory.steps) > COMPARED_STEPS:
        older = memory.steps[-COMPARED_STEPS - 1]
        older.gist = older.answer = ""
        del memory.steps[:-_MAX_STEPS]
    if result is None:
        return
    memory.frame, memory.edges = result.frame, result.edges
    memory.boilerplate = result.boilerplate or memory.boilerplate
    if result.lines:
        _keep_latest(memory.lines, result.lines, MAX_LINES)
    if step.kind == "news":
        memory.context = f"{memory.context}\n{result.text[:_CONTEXT_PER_RESULT].lower()}"[-_CONTEXT_CHARS:]
    elif call.measures.same_result and call.like and call.like.exact != step.exact and step.kind != "change":
        memory.handed_out = f"{memory.handed_out}\n{result.ends}"[-_HANDED_OUT_CHARS:]
    if call.numbers:
        gauge = call.numbers.gauge
        memory.gauges = [*(known for known in memory.gauges if known.key != gauge.key), gauge][-_MAX_GAUGES:]


def _keep_clue(call: Call, pattern: str, weight: float) -> None:
    step, like, ends = call.step, call.like, call.result.ends if call.result else ""
    answer = hash_text(step.answer or skeleton(ends).decode(errors="replace"))
    has_noise = call.twin is not None and call.twin.exact != step.exact
    found = Clue(
        seq=step.mark.seq,
        step=step.mark.step,
        seed=step.seed,
        pattern=pattern,
        weight=weight,
        tool=step.tool,
        action=step.gist[:_CLUE_CHARS],
        result=(call.shown or "")[:_CLUE_CHARS],
        # A tool's fault is the same fault whatever was asked of it. Any other loop is told by its call too.
        signature=answer if step.failed else answer ^ step.template,
        repeat_of=like.mark.seq if like else None,
        sightings=step.sightings,
        failed=step.failed,
        ignored=(noise.forms_in((call.shown or "")[:_HANDED_OUT_CHARS].lower()) or ("stamps",)) if has_noise else (),
    )
    call.memory.clues = [*call.memory.clues[1 - _MAX_CLUES :], found]


# Messages


def response(memory: LoopMemory, track: Track, turn: Turn, mark: Mark, alarm: Alarm | None) -> None:
    if len(track.response_text) > SHORTEST_REASONING:
        track.openings = [*track.openings[1 - _MAX_REASONING :], track.response_text[:OPENING_CHARS]]
        track.closings = [*track.closings[1 - _MAX_REASONING :], track.response_text[-CLOSING_CHARS:]]
    if track.response_text and not (track.response_calls or track.asked_calls):
        memory.request.said = track.response_text[:ANSWER_CHARS]
    spent, tokens = track.spent, (turn.input_tokens or 0) + (turn.output_tokens or 0)
    track.spent = Waste(
        turns=spent.turns + 1,
        tokens=spent.tokens + tokens,
        cost_usd=spent.cost_usd + (turn.cost_usd or 0.0),
        unpriced_tokens=spent.unpriced_tokens + tokens * (turn.cost_usd is None),
    )
    track.response, track.response_calls, track.asked_calls, track.turn_alarm = mark, 0, turn.calls, alarm
    track.response_text = both_ends(turn.text, KEPT_CHARS) if turn.text else ""
    memory.has_turns, memory.has_text = True, memory.has_text or bool(turn.text)


def talk_so_far(memory: LoopMemory, track: Track) -> Talk | None:
    """Settle the previous response, now that it is known whether it had calls. None while the agent is at work."""
    previous, talk = track.response, track.talk
    if talk is None and previous and not (track.response_calls or track.asked_calls):
        replies = memory.request.replies - (memory.request.step > previous.step)
        talk = track.talk = Talk(previous, replies=replies, news=memory.news)
        _keep_message(memory, talk, measure_message(track.response_text, memory, talk))
    elif talk and talk.provisional:
        talk.evidence, talk.provisional = talk.provisional, None
        talk.replies = talk.provisional_replies
    return talk


def message(
    memory: LoopMemory, track: Track, said: Message, judgement: Judgement, evidence: Evidence, mark: Mark
) -> None:
    talk = track.talk
    assert talk is not None
    _keep_message(memory, talk, said)
    talk.provisional, talk.provisional_replies, talk.news = evidence, memory.request.replies, memory.news
    if judgement.pattern:
        clue(memory, track, mark, judgement.pattern, said.text[:100], judgement.weight)
    else:
        talk.onset = mark


def _keep_message(memory: LoopMemory, talk: Talk, said: Message) -> None:
    _keep_latest(memory.words, said.words, _MAX_WORDS)
    if said.text:
        talk.recent = [*talk.recent[1 - _MAX_MESSAGES :], said.text.lower()]


def reply(memory: LoopMemory, said: Reply, loops: list[Loop], step: int) -> None:
    request = memory.request
    _keep_latest(memory.words, [said.digest], _MAX_WORDS)
    request.replies, request.step = request.replies + 1, step
    request.answer, request.said, request.has_same_answer = said.answer, "", said.has_same_answer
    request.is_repeat, request.follows_answer = not said.is_new_request, said.follows_answer
    request.fills_a_slot, request.calls, request.news = said.fills_a_slot, 0, 0
    request.previous_text, request.text = request.text[: KEPT_CHARS // 2], said.text
    if not said.is_new_request:
        return
    memory.gauges = []
    for track in memory.tracks.values():
        start_afresh(track, step)
        # A new request ends a loop of calls. A loop of questions goes on through its answers.
        if any(loop.tools and loop.paged_seq == track.loop_seq for loop in loops):
            track.loop_seq = None
        if said.was_woken and track.talk and not said.follows_question:
            track.talk = None


def start_afresh(track: Track, step: int) -> None:
    track.since, track.evidence, track.means = step, Evidence(), NO_MEANS
    track.familiar = Evidence()
    track.call_alarm = track.wait = None
    track.run, track.counted_to, track.matches = 0.0, 0, []


# The harness's own signals


def progress(track: Track, value: float, min_per_turn: float, mark: Mark) -> Signals:
    """Count the turns since `progress` last rose at the minimum rate."""
    seen = track.signals = track.signals or Signals()
    best = seen.progress
    has_risen = best is not None and signals.rises_fast_enough(value - best, seen.slow_turns + 1, min_per_turn)
    # A fall to the start is a new stage that is measured from there.
    if best is None or has_risen or value == 1 or value <= best - 0.5:
        seen.progress, seen.progress_onset, seen.slow_turns = value, mark, 0
    else:
        seen.slow_turns += track.wait is None
    if has_risen:
        # The harness knows best: whatever looked like a loop is getting somewhere.
        start_afresh(track, mark.step - 1)
        track.talk, seen.revisits = None, 0
    return seen


def state(track: Track, value: Any, mark: Mark) -> Signals:
    """Count the turns in a row whose state is the same as a recent one, or very like it."""
    seen = track.signals = track.signals or Signals()
    if track.wait or (isinstance(value, str) and is_unknown(value)):
        return seen
    snapshot = signals.take_snapshot(value, loose_fields=4, loose_chars=80)
    if any(snapshot.is_like(known, _VERY_SIMILAR) for known in seen.states):
        seen.revisits += 1
        return seen
    older = [signals.Snapshot(known.whole) for known in seen.states[1 - _MAX_STATES : 1 - _STATES_IN_FULL]]
    seen.states = [*older, *seen.states[1 - _STATES_IN_FULL :], snapshot]
    seen.revisits, seen.state_onset = 0, mark
    return seen


# Loop records


def begin_loop(track: Track, loops: list[Loop], loop: Suspicion, alarm: Alarm, mark: Mark) -> None:
    loops.append(
        Loop(
            alert_id=loops[-1].alert_id if loops else "",
            agent=loop.agent,
            pattern=loop.pattern,
            signature=loop.signature,
            tools=loop.tools[:4],
            onset_seq=loop.onset_seq,
            onset_step=loop.onset_step,
            onset_ts=loop.onset_ts,
            paged_seq=mark.seq,
            last_seq=mark.seq,
            last_step=mark.step,
            last_ts=mark.ts,
            **asdict(loop.spent),
        )
    )
    track.loop_seq, track.charged, track.informative_steps = mark.seq, _spent_by(track, mark), 0.0
    outlasted_news = alarm.limit == "custom" or alarm.pattern in ("same_error", "unreachable_target")
    track.steps_needed = _STEPS_OUT_OF_A_LONG_LOOP if outlasted_news else _STEPS_OUT_OF_A_LOOP


def follow_loops(
    memory: LoopMemory,
    track: Track,
    loops: list[Loop],
    judgement: Judgement,
    alarm: Alarm | None,
    call: Call | None,
    mark: Mark,
) -> None:
    """Charge a step to its agent's loop, or count it towards the end of the session's loops."""
    loop = next((loop for loop in reversed(loops) if loop.paged_seq == track.loop_seq), None)
    is_new_action = call is not None and call.step.kind == "change" and judgement.weight < 0.2
    if loop and track.charged and alarm and not is_new_action and (judgement.pattern or alarm.pattern):
        # The first of a run of equal calls looked useful until it came again.
        is_uncharged = call and call.twin and loop.last_step < call.twin.mark.step <= track.charged.step
        since = call.twin.mark if call and call.twin and is_uncharged else track.charged
        loop.turns, loop.tokens, loop.cost_usd, loop.unpriced_tokens = astuple(
            track.spent.minus(since.spent).plus([loop])
        )
        loop.last_seq, loop.last_step, loop.last_ts = mark.seq, mark.step, mark.ts
        track.charged, track.informative_steps = _spent_by(track, mark), 0.0
    elif is_new_action or (judgement.keep < 1 and not judgement.pattern):
        for each in memory.tracks.values():
            each.informative_steps += 1 if each is track else _STEP_OF_ANOTHER_AGENT
            if each.loop_seq is not None and each.informative_steps >= each.steps_needed:
                each.loop_seq = None
                start_afresh(each, max(loop.last_step for loop in loops))
        track.charged = _spent_by(track, mark)


def _spent_by(track: Track, mark: Mark) -> Mark:
    return replace(mark, spent=track.spent)
