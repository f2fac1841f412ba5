"""Adds what a model response means to its agent's evidence, and says how close that is to a page."""

from xxhash import xxh32_hexdigest

from stallwatch.config.detection import Rules
from stallwatch.detect.loops import signals, weights, wording
from stallwatch.detect.loops.call import Finding
from stallwatch.detect.loops.call_alarms import is_worth_a_nudge
from stallwatch.detect.loops.chants import CHANT_SENTENCES, find_chant
from stallwatch.detect.loops.memory import Alarm, Clue, LoopMemory, Mark, Signals, Talk, Track
from stallwatch.detect.loops.talk import learn_message, weigh_message
from stallwatch.events import Turn
from stallwatch.events.text import excerpt
from stallwatch.events.values import as_text

_SHOWN_CHARS = 100
_SHORTEST_CHANT = 150
# A revisited state is better evidence than slow progress, so it takes fewer turns.
_REVISITS_PER_STALLED_TURN = 2 / 3


def weigh_talk(
    memory: LoopMemory, track: Track, turn: Turn, mark: Mark, rules: Rules
) -> tuple[Finding | None, Alarm | None]:
    """A response is judged as it comes, before it is known whether calls follow. `take_back_talk` mends that."""
    previous = track.response
    follows_talk = previous is not None and not track.response_calls
    # Where no turn has ever had text, an absent text is unknown and not empty.
    if previous is None or not (follows_talk or track.talk) or (turn.text is None and not memory.has_text):
        return None, None
    talk = track.talk
    if talk is None:
        replies = memory.request.replies - (memory.request.seq > previous.seq)
        talk = track.talk = Talk(onset=previous, replies=replies, news=memory.news)
        learn_message(talk, track.response_text, rules.similarity)
    text = turn.text or ""
    finding = weigh_message(talk, text, memory.request, rules.similarity)
    others_progressed = talk.news != memory.news
    talk.replies_before, talk.replies = talk.replies, memory.request.replies
    talk.news, talk.provisional = memory.news, 0.0
    evidence = talk.evidence
    if finding.pattern is None or others_progressed:
        evidence.drain(weights.AFTER_NEW_MESSAGE)
        talk.onset = mark
        return finding, None
    talk.provisional = finding.weight
    evidence.add(_clue(mark, finding.pattern, text, finding.weight), talk.onset or mark)
    # A response without text is usually one with calls, unless the one before had neither.
    if not (follows_talk or finding.pattern == "repeated_question") or (not text and track.response_text):
        return finding, None
    limit = rules.repeats - 1
    nudges = is_worth_a_nudge(evidence.score, limit)
    return finding, Alarm(evidence.score / limit, nudges, evidence.onset or mark, evidence.count + 1, evidence.clues)


def take_back_talk(track: Track, *, is_informative: bool) -> None:
    """A call followed the latest message, so that message was no idle talk."""
    if is_informative:
        track.talk = None
    elif (talk := track.talk) and talk.provisional:
        talk.evidence.score -= talk.provisional
        talk.evidence.count -= 1
        talk.replies = talk.replies_before
        talk.evidence.clues, talk.provisional = talk.evidence.clues[:-1], 0.0


def weigh_chant(memory: LoopMemory, text: str, mark: Mark, rules: Rules) -> Alarm | None:
    if len(text) < _SHORTEST_CHANT or not (chant := find_chant(text)):
        return None
    sentence, count = chant
    unasked = count - wording.times_asked(memory.request.text)
    level = unasked / CHANT_SENTENCES * weights.DEFAULT_LIMIT / (rules.repeats - 1)
    return Alarm(level, level >= 1, mark, count, [_clue(mark, "chanting", sentence)])


def weigh_progress(track: Track, progress: float, mark: Mark, rules: Rules) -> Alarm | None:
    seen = track.signals = track.signals or Signals()
    if signals.note_progress(
        seen, progress, rules.min_progress_per_turn, mark, is_waiting=track.waiting_since is not None
    ):
        # The harness knows best: whatever looked like a loop is getting somewhere.
        track.calls.drain(weights.AFTER_NEWS)
        track.talk = track.call_alarm = track.waiting_since = None
        track.gauges, seen.revisits = [], 0
    if not seen.slow_turns:
        return None
    level = seen.slow_turns / rules.stalled_turns
    clue = _clue(mark, "no_progress", f"now at {progress:.1%}", signed="")
    return Alarm(level, level >= 0.75, seen.progress_onset or mark, seen.slow_turns, [clue], "stalled_turns")


def weigh_state(memory: LoopMemory, track: Track, state: object, mark: Mark, rules: Rules) -> Alarm | None:
    seen = track.signals = track.signals or Signals()
    if track.waiting_since is None:
        signals.note_state(seen, state, mark, memory.news)
    if not seen.revisits:
        return None
    level = seen.revisits / (rules.stalled_turns * _REVISITS_PER_STALLED_TURN)
    clue = _clue(mark, "state_revisited", as_text(state))
    return Alarm(level, level >= 0.75, seen.state_onset or mark, seen.revisits, [clue], "stalled_turns")


def _clue(mark: Mark, pattern: str, text: str, weight: float = 1.0, signed: str | None = None) -> Clue:
    shown = excerpt(text, _SHOWN_CHARS)
    words = wording.NUMBER.sub("", shown.lower()) if signed is None else signed
    return Clue(
        mark.seq, pattern, weight, None, shown, "", xxh32_hexdigest(f"{pattern} {words}".encode(errors="replace"))
    )
