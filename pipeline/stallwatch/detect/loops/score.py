"""How stallwatch decides. Everything that turns a measured step into evidence, and evidence into a page, is here.

Each agent has a running score, counted in repeats. A step leaves a share of the score and adds a weight of its own:

    score = keep * score + weight

A page comes at `repeats - 1`, and a nudge one repeat earlier. Three things set `keep` and `weight` for a call:

1. Plain rules, for an unbroken run of calls that bring nothing. The same call and result weighs 1, so the 4th equal
   call pages, and so does the 3rd lap of a cycle. The score is never below what these rules give.
2. The model, for everything less plain: two logistic functions of the call's measures, fitted on real runs. It adds
   nothing for a call that brought news, and never more than 1.
3. Reasons to wait, which divide the weight or put a time limit in its place. None of them lasts for ever.

Known calls that are answered in known words are also counted apart, since numbers that move can keep the score low.
Messages without calls have a score of their own, and the harness's `progress` and `state` are judged by turns.
"""

import math
from operator import mul

import msgspec
from msgspec.structs import astuple

from stallwatch.config.detection import Rules, ToolRules
from stallwatch.detect.loops import hints, signals
from stallwatch.detect.loops.calls import Call, Measures
from stallwatch.detect.loops.memory import UNKNOWN, Alarm, Evidence, LoopMemory, Mark, Signals, Step, Talk, Track, Wait
from stallwatch.detect.loops.messages import Chant, Message, shares_words
from stallwatch.detect.loops.text import mentions
from stallwatch.detect.loops.weights import WEIGHTS

# The score that pages at the default of 4 repeats. Limits that are counted otherwise are stated for it, and scale.
DEFAULT_LIMIT = 3.0
# Below this the evidence has no onset yet, or has lost it.
_FORGOTTEN_BELOW = 0.3
_LIGHTEST_CLUE = 0.1

_WEIGHT, _KEEP = zip(*(WEIGHTS[name] for name in Measures.__struct_fields__), strict=True)


class Judgement(msgspec.Struct, gc=False):
    """What one step means."""

    reason: str
    pattern: str | None = None
    weight: float = 0.0
    keep: float = 1.0
    # The least that the score is after this step, by the plain rules.
    floor: float = 0.0
    # The part of the model's weight that counts, or None if the model was not asked.
    share: float | None = None
    waits: bool = False
    is_excused: bool = False
    # The sum of the plain weights of the unbroken run of steps that brought nothing, with this one.
    run: float = 0.0


def accumulate(evidence: Evidence, judgement: Judgement, onset: Mark) -> Evidence:
    drained = (1 - judgement.keep) * min(evidence.score, DEFAULT_LIMIT)
    score = max(evidence.score - drained + judgement.weight, judgement.floor)
    if score < _FORGOTTEN_BELOW and judgement.weight < _LIGHTEST_CLUE:
        return Evidence(score)
    return Evidence(score, evidence.count + (judgement.pattern is not None), evidence.onset or onset)


def _alarm(evidence: Evidence, limit: float, repeats: int, *, of_calls: bool) -> Alarm | None:
    nudges = evidence.score >= max(limit - 1, 1) - 1e-6
    return Alarm(evidence.score / limit, nudges, evidence.onset, repeats, of_calls) if evidence.onset else None


# Calls

# A response may hold this many calls, equal or not, before its repeats count.
_PARALLEL_CALLS = 10
# The same failure this often pages, whatever the agent does in between.
_STRIKES = 11
_KEPT_BY_A_STALE_STEP = 0.95
# Plain weights, for each step of an unbroken run that brings nothing. The same call and result weighs 1.
_SAME_ERROR = 0.6
_SAME_NUMBERS = 3 / 8
_SAME_CONTENT = 1 / 3
_EARLIER_CALL = 1 / 4
_ANY_STALE_STEP = 1 / 8
_NEXT_ITEM = 1 / 20
_LAPS_OF_NAMES = 3
# The 9th known call that is answered in known words pages.
_FAMILIAR_CALL = 3 / 8
# Without its result, the 13th call that is made for the same stated reason pages.
_SAME_REASON = 1 / 4
# Such a number may be a battery's charge.
_KEPT_BY_A_FALLING_NUMBER = 0.85
# The same call and the same answer, each time that the user asks, pages the 8th time.
_ASKED_AGAIN = 7 / 3
_MOST_THINGS = 30
_FURTHER_CHECK = 0.1
_WORDS_OF_ANOTHER_ITEM = 5


def judge_call(call: Call, rules: Rules, tool_rules: ToolRules) -> Judgement:
    step, track = call.step, call.track
    if call.novelty is None or step.action == UNKNOWN:
        return _judge_unknown(call)
    if step.kind == "news":
        return _judge_news(call)
    if call.same and call.same.mark.step <= track.since:
        return Judgement("done once for each request", keep=0.9)
    if call.like and call.like.response == step.response:
        if call.twin and track.response_calls >= _PARALLEL_CALLS:
            return Judgement("one of a flood of equal calls", "exact_repeat", 0.5, run=track.run)
        return Judgement("made together with a call like it", run=track.run)
    if waiting := _judge_wait(call, tool_rules):
        return waiting
    if step.kind == "aside" and not call.twin and [known.kind for known in call.earlier[-2:]] != ["aside"] * 2:
        return Judgement("a note or a pause", run=track.run)
    if not (call.twin or step.has_content) and hints.PRINTS.fullmatch(step.gist):
        return Judgement("a command that does nothing", "no_op", 0.45, run=track.run)
    if step.kind == "change":
        return _by_model(call, "a new action was accepted")
    reason, pattern, plain_weight = _name(call, rules)
    if excuse := _excuse(call):
        return Judgement(excuse[0], pattern, 1 / excuse[1], is_excused=True)
    judgement = _by_model(call, reason, pattern)
    is_thought_between = step.kind == "remark" and any(known.failed for known in call.earlier[-2:])
    judgement.run = track.run + plain_weight if plain_weight or is_thought_between else 0.0
    judgement.floor = max(judgement.run, _laps(call))
    return judgement


def _judge_news(call: Call) -> Judgement:
    if call.same and call.same.failed and not call.step.failed:
        return Judgement("what failed before now works", keep=0.0)
    if call.same and call.nears_an_end:
        return Judgement("it gets nearer to its end", keep=0.4)
    return _by_model(call, "numbers that advance" if call.trend == "advances" else "new information")


def _by_model(call: Call, reason: str, pattern: str | None = None) -> Judgement:
    """A step without a pattern only drains the score. One that shows nothing new at all hardly drains it."""
    values, track = astuple(call.measures), call.track
    keep = _logistic(sum(map(mul, _KEEP, values))) if is_partly_new(call) else _KEPT_BY_A_STALE_STEP
    if pattern is None:
        return Judgement(reason, keep=keep, share=0.0)
    # Calls made together were decided together, so each further one weighs less.
    share = 1 / (track.response_calls + 1) if track.open_response else 1.0
    share *= _FURTHER_CHECK if _is_a_further_check(call) else 1.0
    return Judgement(reason, pattern, share * _logistic(sum(map(mul, _WEIGHT, values))), keep, share=share)


def _is_a_further_check(call: Call) -> bool:
    """The checks that follow one change, such as the formatter, the tests and the status, are one look at it."""
    if not call.measures.change_since or call.step.failed or call.earlier[-1].kind != "repeat":
        return False
    return next(known.kind for known in reversed(call.earlier) if known.kind != "repeat") == "change"


def is_partly_new(call: Call) -> bool:
    is_other_data = call.has_new_picture or (call.trend != "still" and not call.same)
    return call.step.kind in ("news", "change", "remark") or bool(call.novelty) or is_other_data


def _logistic(value: float) -> float:
    return 1 / (1 + math.exp(-value))


def _name(call: Call, rules: Rules) -> tuple[str, str, float]:
    """The reason and pattern of a call that brought little or nothing, and its weight in an unbroken run of such."""
    step, measures = call.step, call.measures
    # Thoughts between two failures do not make the second another try.
    looked_through = () if step.kind == "aside" else ("aside", "remark") if step.failed else ("aside",)
    previous = next((known for known in reversed(call.earlier) if known.kind not in looked_through), step)
    if call.twin:
        if call.twin is previous:
            return "the same call and result", "exact_repeat", 1.0
        if step.failed and (measures.change_since or (measures.news_since and step.sightings > 2)):
            return "the same error after a change", "same_error", _ANY_STALE_STEP
        is_off_target = call.result and call.result.gap and (measures.change_since or measures.news_since)
        return "the same call and result as earlier", "unreachable_target" if is_off_target else "cycle", _EARLIER_CALL
    if measures.misses_target:
        return "numbers that move but get nowhere", "unreachable_target", _SAME_ERROR if step.failed else _SAME_NUMBERS
    if measures.ran_dry:
        return "reading on past the end", "past_the_end", _SAME_ERROR * (previous.answer == step.answer)
    is_next_item = measures.listed or measures.not_found
    is_same_again = previous is not step and (previous.exact == step.exact or previous.steady == step.steady != UNKNOWN)
    if measures.reworded and measures.similar_action >= rules.similarity and (measures.not_found or not call.novelty):
        # Lookups that find nothing repeat their query, so those results are only alike.
        finds_nothing_again = measures.not_found and previous.tool == step.tool and not previous.has_content
        is_plain = finds_nothing_again or measures.unchanged or (is_same_again and step.failed)
        weight = 1.0 if is_plain and not measures.success else _SAME_NUMBERS if is_same_again else _SAME_CONTENT
        return "nearly the same call, and nothing new", "near_duplicate", weight
    if step.failed:
        weight = _SAME_ERROR if measures.fails_again and previous.wording == step.wording else _ANY_STALE_STEP
        return "another attempt met the same error", "same_error", _NEXT_ITEM if is_next_item else weight
    if measures.same_call_wanders:
        return "only numbers differ, and they get nowhere", "nothing_new", _SAME_NUMBERS
    if is_partly_new(call):
        return "most of the result was seen before", "nothing_new", 0.0
    # Wholly other words with the same answer may be the items of a batch.
    is_reread = measures.rereads and call.variation.fresh_words < _WORDS_OF_ANOTHER_ITEM
    weight = _SAME_CONTENT if is_reread else 0.0 if is_next_item or measures.counts_on else _ANY_STALE_STEP
    return "the result was seen before", "nothing_new", weight


def _laps(call: Call) -> float:
    """The score of an unbroken run of repeats, where two more laps make the default limit. Notes are looked through."""
    if not call.twin:
        return 0.0
    run = [call.step]
    for known in reversed(call.earlier):
        if known.kind != "aside" or call.step.kind == "aside":
            if known.sightings == 1 or known.mark.step <= call.track.since or known.waits:
                break
            run.append(known)
    period = len({(known.action, known.steady or known.exact) for known in run})
    return len(run) * DEFAULT_LIMIT / (2 * period) if period > 1 and len(run) > period else 0.0


def _excuse(call: Call) -> tuple[str, float] | None:
    """A reason to repeat a call, and how many times the usual number of repeats it allows."""
    step, measures, track, request = call.step, call.measures, call.track, call.memory.request
    if not call.same:
        return _excuse_an_audit(call)
    if asked := _times_asked(call, call.same):
        return "the user asked for it this often", asked
    if step.failed:
        return None
    if hints.count_off(track.response_text) > track.counted_to:
        return "the agent is counting its runs", 20
    if not step.has_content and track.signals and len(track.signals.states) > 1 and not track.signals.revisits:
        return "the harness reports a new state", 25
    if call.has_new_picture and not step.has_content:
        return "only a picture differs", 12
    if call.novelty and not call.twin and hints.is_move(step.gist, ""):
        return "a move, and the view changes", 20
    if measures.counts_up:
        return "only a rising number differs", 25 if not step.has_content else 8 if call.trend == "rises" else 2
    if call.since_same:
        return None
    if not step.has_content and hints.is_move(step.gist, call.ends) and (measures.echoes_call or measures.success):
        return "a move that is only acknowledged", 4
    if not request.follows_answer or request.step < call.same.mark.step:
        return None
    is_in_vain = request.has_same_answer and not (measures.success and measures.brief)
    return "the user asked again", _ASKED_AGAIN if is_in_vain else 12


def _times_asked(call: Call, same: Step) -> int:
    """The count in "run it 20 times", or in "make 10 keys" if the call makes one more each time, while that lasts."""
    step, request = call.step, call.memory.request.text
    if step.sightings <= (times := hints.times_asked(request)):
        return times
    if step.failed or step.has_content or not (call.measures.success or same.exact != step.exact):
        return 0
    things = min(hints.things_asked(request), _MOST_THINGS)
    return things if sum(known.action == step.action for known in call.earlier) < things else 0


def _excuse_an_audit(call: Call) -> tuple[str, float] | None:
    """Where each item of a list is checked, a refusal or a dull answer is a finding."""
    is_other_data = call.step.has_content and not (call.like and call.like.exact == call.step.exact)
    if call.variation.keeps_stride and call.event.status == "ok" and is_other_data and not call.is_the_same_page():
        return "the next step of a sweep", 60
    if not (call.variation.same_slot and all(known.is_listed for known in (call.step, *call.earlier[-2:]))):
        return None
    if call.step.failed:
        return "the next item of a list fails too", 20
    # Almost any number can be found in an earlier result, so that shows no list.
    is_own_answer = call.measures.not_found or (is_other_data and not call.measures.same_template)
    is_past_the_end = call.measures.ran_dry or call.variation.counts_on
    return ("the next item of a list brings little", 60) if is_own_answer and not is_past_the_end else None


def _judge_unknown(call: Call) -> Judgement:
    """Unknown is never equal, so only what is known to recur counts: a failure, a restart, or the agent's reason."""
    step, same, request = call.step, call.same, call.memory.request
    if step.kind == "news":
        return Judgement("new information", keep=0.35)
    if same and request.is_repeat and not request.follows_answer and request.step > same.mark.step:
        return Judgement("the same call after the same notice", "exact_repeat", 0.75)
    earlier = same or call.like
    if step.failed and earlier and earlier.failed and earlier.response != step.response:
        return Judgement("it failed again", "same_error", 0.4)
    if call.novelty is None and _repeats_itself_in_words(call):
        return Judgement("the same call for the same reason", "same_reasoning", _SAME_REASON)
    return Judgement(f"its {'arguments are' if step.action == UNKNOWN else 'result is'} not known", keep=0.9)


def _repeats_itself_in_words(call: Call) -> bool:
    """Where results are not logged, as with screenshots, what the agent says is the only sign of what it saw."""
    track = call.track
    if track.response_calls or not call.gives_the_same_reason():
        return False
    said = f"{call.step.gist} {track.response_text}".lower()
    is_known_call = (call.same and call.same.mark.step > track.since) or call.aims_alike()
    return is_known_call and not (hints.SLEEP.search(said) or hints.means_to_wait(said))


# Waiting

# Polls closer than this wait for nothing but the model.
_BUSY_SECONDS = 8.0
_IDLE_SECONDS = 20.0
# No model takes this long to repeat itself, twice running.
_SURELY_IDLE_SECONDS = 150.0
_CALLS_IN_A_POLL = 3
_LONG_STATUS = 200
_BUSY_FAILING_POLL = 0.3


def _judge_wait(call: Call, tool_rules: ToolRules) -> Judgement | None:
    """A poll is judged by how long it has lasted. One with no pause, or one that fails, also counts as a repeat."""
    step, track = call.step, call.track
    if not call.same:
        return None
    has_slept = any(known.waits and known.kind == "aside" for known in (step, *call.since_same))
    if not (tool_rules.wait_seconds or has_slept or _waits_for_something(call, call.same)):
        return None
    if call.memory.news > track.news or call.trend == "rises":
        return Judgement("what it waits for is moving", keep=0.5, waits=True)
    is_busy = not has_slept and step.mark.ts - call.same.mark.ts < _BUSY_SECONDS
    is_counted = (
        not tool_rules.wait_seconds
        and step.kind != "aside"
        and (is_busy or (step.failed and not call.took_as_long_as_it_asked()))
    )
    weight = _BUSY_FAILING_POLL if is_busy and step.failed else _ANY_STALE_STEP
    return Judgement("a poll with no change", "endless_poll", is_counted * weight, waits=True)


def _waits_for_something(call: Call, same: Step) -> bool:
    step, track, memory = call.step, call.track, call.memory
    if call.took_as_long_as_it_asked() or hints.SLEEP.search(step.gist.lower()):
        return True
    # In a long lap, a "pending" is just one of the things that the agent keeps looking at.
    if len({known.action for known in call.since_same if known.kind != "aside"}) >= _CALLS_IN_A_POLL:
        return False
    # Below its first line, a failure often logs what the tool waited for, and a page can have any word in it.
    is_alone = all(known.kind == "aside" or known.waits for known in call.since_same)
    is_long = len(call.ends) > _LONG_STATUS
    is_wordy = (is_long or not call.since_same) if step.failed else (is_long and not is_alone)
    said = call.ends.partition("\n")[0] if is_wordy else call.ends
    if step.kind != "aside" and (hints.is_pending(said, step.failed) or any(known.waits for known in call.since_same)):
        return True
    if memory.news > track.news and not step.failed:
        # An agent that began since the last such call was started by it, and not waited for.
        others = (
            name for name, known in memory.tracks.items() if known is not track and known.first_step < same.mark.step
        )
        names_another = any(name and mentions(f"{step.gist} {call.ends}", name) for name in others)
        return names_another or bool(call.measures.brief and call.measures.success)
    # The model's pace is learned from its useful calls. One long gap may be a restart, so it takes two.
    working = (call.event.duration_ms or 0) / 1000 if step.has_content or step.failed else 0
    idle = min(call.gap - working, track.last_gap)
    usual = (
        _SURELY_IDLE_SECONDS if track.pace is None else min(max(_IDLE_SECONDS, 3 * track.pace), _SURELY_IDLE_SECONDS)
    )
    return (idle >= usual and not step.failed) or hints.means_to_wait(track.response_text[:200].lower())


class Tally(msgspec.Struct, gc=False):
    """An agent's counts after a call, and how close they are to a page."""

    evidence: Evidence
    familiar: Evidence
    strikes: float
    wait: Wait | None
    matches: list[int]
    alarm: Alarm | None = None


def weigh_call(call: Call, judgement: Judgement, rules: Rules, tool_rules: ToolRules) -> Tally:
    """A call can page by the score, by a run of familiar calls, by a long wait, or by a failure that outlasts news."""
    step, track, like = call.step, call.track, call.twin or call.like
    onset = like.mark if like and like.mark.step > track.since and step.mark.step - like.mark.step <= 30 else step.mark
    moves_on = step.kind == "news" or (step.kind == "change" and call.variation.keeps_stride)
    wait = None if moves_on or (judgement.waits and not judgement.pattern) else track.wait
    evidence, familiar = accumulate(track.evidence, judgement, onset), _familiar(call, judgement, onset)
    tally = Tally(evidence, familiar, _strikes(call, judgement), wait, [])
    if step.exact == UNKNOWN:
        tally.matches, tally.alarm = _cycle_of_names(call)
    if judgement.pattern is None:
        return tally
    limit = (tool_rules.repeats or rules.repeats) - 1
    repeats = tally.evidence.count + 1
    alarms = [
        tally.alarm,
        _alarm(tally.evidence, limit, repeats, of_calls=True),
        _alarm(familiar, limit, familiar.count + 1, of_calls=True),
    ]
    if judgement.waits:
        allowance = tool_rules.wait_seconds or rules.wait_seconds
        wait = wait or Wait(onset)
        # No single gap uses up the allowance, since it may have been an outage of ours.
        tally.wait = wait = Wait(
            wait.onset, wait.polls + (step.kind != "aside"), wait.seconds + min(call.gap, allowance / 3)
        )
        level, polls = wait.seconds / allowance, max(wait.polls, step.sightings)
        alarms.append(Alarm(level, level >= 0.8, wait.onset, polls, True, "endless_poll", "wait_seconds"))
    elif tally.strikes:
        level = tally.strikes / _STRIKES * DEFAULT_LIMIT / limit
        first = next(
            known for known in call.earlier if known.template == step.template and known.mark.step > track.since
        )
        has_a_target = call.measures.misses_target or (call.result and call.result.gap)
        pattern = "same_error" if step.failed and not has_a_target else "unreachable_target"
        alarms.append(Alarm(level, level >= 0.8, first.mark, max(step.sightings, round(tally.strikes)), True, pattern))
    tally.alarm = max(filter(None, alarms), key=lambda alarm: (alarm.nudges, alarm.level), default=None)
    return tally


def _familiar(call: Call, judgement: Judgement, onset: Mark) -> Evidence:
    """Known calls that are answered in known words. Numbers that move on a screen hide these from the score."""
    step, same, before = call.step, call.same, call.track.familiar
    if step.kind == "aside" or judgement.waits or call.novelty is None:
        return before
    if call.novelty or call.has_new_picture or call.trend == "varies" or step.kind == "change":
        return Evidence()
    if same and (same.mark.step <= call.track.since or call.nears_an_end):
        return Evidence()
    if not judgement.pattern:
        return accumulate(before, Judgement("", keep=_KEPT_BY_A_FALLING_NUMBER), onset)
    is_known_call = same or call.variation.is_nonce or call.aims_alike()
    may_be_work = judgement.is_excused or not (step.has_content or step.failed)
    if may_be_work or not is_known_call or (call.twin and step.sightings < 3):
        return before
    return accumulate(before, Judgement("", judgement.pattern, _FAMILIAR_CALL), onset)


def _strikes(call: Call, judgement: Judgement) -> float:
    """How far a failure has outlasted new things between its laps. The more there is between, the less it counts."""
    step, earlier = call.step, call.twin or call.same or call.earlier_version()
    if not earlier or earlier.mark.step <= call.track.since or judgement.waits:
        return 0.0
    since = call.since_same if call.same else call.earlier[call.earlier.index(earlier) + 1 :]
    between = sum(known.kind in ("news", "change") for known in since)
    is_alike = earlier.wording == step.wording or ((call.novelty or 0) < 0.2 and not between)
    fails_alike = step.failed and earlier.failed and step.kind != "news" and is_alike
    is_same = call.twin and (step.failed or (call.result and call.result.gap))
    if not (is_same or fails_alike or call.measures.misses_target):
        return max(earlier.strikes - 1, 0.0) if call.trend == "advances" else 0.0
    return earlier.strikes + (2.2 if call.measures.misses_target else 1) / max(between, 1) ** 2


def _cycle_of_names(call: Call) -> tuple[list[int], Alarm | None]:
    """Without results, a repeating run of calls is worth a nudge and never a page."""
    step = call.step
    earlier = [known for known in call.earlier if known.mark.step > call.track.since]
    matches = signals.count_matches(
        call.track.matches,
        [(known.tool, known.action, known.exact) for known in earlier[-signals.MAX_PERIOD :]],
        (step.tool, step.action, UNKNOWN),
    )
    if not (cycle := signals.find_cycle(matches, _LAPS_OF_NAMES)):
        return matches, None
    period, laps = cycle
    run = [*earlier, step][-period * laps :]
    if len({known.response for known in run}) < _LAPS_OF_NAMES:
        return matches, None
    return matches, Alarm(0.0, True, run[0].mark, laps, True, "same_tools", period=period)


# Messages

_NOTHING_NEW = 0.1
_LITTLE_NEW = 0.4
_LONG_NOTICE = 200
_CHANTED_SENTENCES = 12
_CHANTED_WITH_A_COUNTER = 64


def judge_message(message: Message, talk: Talk, memory: LoopMemory, rules: Rules) -> Judgement:
    """Weigh a message of an agent that has made no informative call since its last message."""
    request = memory.request
    if message.novelty is None or talk.news != memory.news:
        return Judgement("its text is not known" if message.novelty is None else "others are at work", keep=0.5)
    if not message.text.strip():
        return Judgement("an empty turn", "empty_turns", 1.0)
    is_same = message.novelty <= _NOTHING_NEW or message.similarity >= rules.similarity
    weight = 1.0 if is_same else 0.5 if message.novelty <= _LITTLE_NEW else 0.0
    if message.fills_a_slot:
        weight = 0.0
    elif message.has_new_number:
        weight *= 0.1 if len(message.text) < 60 else 0.5
    if request.replies > talk.replies:
        return _judge_answer(message, weight, talk, memory)
    if len(message.text) <= 160 and hints.ANNOUNCES.search(message.text.lower()) and not message.has_new_number:
        return Judgement("announces an action and takes none", "announcing", max(weight, 0.35))
    return Judgement("says nothing new", "repeated_message", weight) if weight else Judgement("a new message", keep=0.5)


def _judge_answer(message: Message, weight: float, talk: Talk, memory: LoopMemory) -> Judgement:
    request = memory.request
    if weight and message.is_question:
        # A user who answers in the same words again, or with one of the choices, has answered.
        was_answered = shares_words(request.text, f"{request.previous_text} {message.text}") or request.is_repeat
        if not (was_answered and request.fills_a_slot):
            return Judgement(
                "asks what was just answered",
                "repeated_question",
                weight * (1 if was_answered or not talk.evidence.count else 0.4),
            )
    if request.is_repeat:
        # The same complaint again shows that even a new message got nowhere.
        is_complaint = hints.FAILURE.search(request.text)
        least = 0.4 if is_complaint else 0.1 if len(request.text) >= _LONG_NOTICE else 0.0
        weight = max(weight / 3 if request.calls else weight, least)
        if weight:
            return Judgement("the same notice again, and no way on", "repeated_message", weight)
    return Judgement("answers the user", keep=0.5)


def weigh_message(
    message: Message, judgement: Judgement, track: Track, talk: Talk, rules: Rules
) -> tuple[Evidence, Alarm | None]:
    """A response is judged before it is known whether calls follow, so it pages only where that is unlikely."""
    evidence = accumulate(talk.evidence, judgement, talk.onset)
    follows_talk = not track.response_calls and (message.text or not track.response_text)
    if judgement.pattern and (follows_talk or judgement.pattern == "repeated_question"):
        return evidence, _alarm(evidence, rules.repeats - 1, evidence.count + 1, of_calls=False)
    return evidence, None


def chant_alarm(chant: Chant, request: str, mark: Mark, rules: Rules) -> Alarm:
    if chant.has_counter:
        level = (chant.count - hints.largest_count(request)) / _CHANTED_WITH_A_COUNTER
    else:
        level = (chant.count - hints.times_asked(request)) / _CHANTED_SENTENCES
    level *= DEFAULT_LIMIT / (rules.repeats - 1)
    return Alarm(level, level >= 1, mark, chant.count, False, "chanting")


# The harness's own signals

# A revisited state is better evidence than slow progress, so it takes fewer turns.
_REVISITS_PER_STALLED_TURN = 2 / 3


def progress_alarm(signals: Signals, mark: Mark, rules: Rules) -> Alarm:
    level = signals.slow_turns / rules.stalled_turns
    onset = signals.progress_onset or mark
    return Alarm(level, level >= 0.75, onset, signals.slow_turns, False, "no_progress", "stalled_turns")


def state_alarm(signals: Signals, mark: Mark, rules: Rules) -> Alarm:
    level = signals.revisits / (rules.stalled_turns * _REVISITS_PER_STALLED_TURN)
    onset = signals.state_onset or mark
    return Alarm(level, level >= 0.75, onset, signals.revisits, False, "state_revisited", "stalled_turns")


def custom_alarm(name: str, mark: Mark) -> Alarm:
    return Alarm(1.0, True, mark, 1, False, name, "custom")
