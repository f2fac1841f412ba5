"""Takes each step of a session through the three stages: measure, score, remember. Only the last one writes."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

import msgspec

from stallwatch.config.detection import Rules, ToolRules
from stallwatch.detect.loops import actions, remember, score, signals
from stallwatch.detect.loops.calls import Call
from stallwatch.detect.loops.custom import CustomDetectors
from stallwatch.detect.loops.describe import Suspicion, clues_of, describe, pattern_of
from stallwatch.detect.loops.memory import COMPARED_STEPS, Alarm, LoopMemory, Mark, Track
from stallwatch.detect.loops.messages import find_chant, measure_message, measure_reply
from stallwatch.detect.loops.score import Judgement
from stallwatch.events import Loop, ToolCall, Turn
from stallwatch.events.values import as_text

_NO_TOOL_RULES = ToolRules()
_NOTHING_TO_JUDGE = Judgement("")
_EXEMPT = Judgement("the tool is exempt")


class StepEvidence(msgspec.Struct, kw_only=True):
    """How one turn or call was judged. `score` is the evidence so far, where 1 pages."""

    seq: int
    reason: str
    score: float = 0.0
    novelty: float | None = None
    repeat_of: int | None = None
    pattern: str | None = None
    limit: str = "repeats"
    paged: bool = False


class LoopWatch:
    """Loop detection under one task type's rules. `on_step` is told how each step was judged."""

    def __init__(
        self,
        rules: Rules,
        custom: CustomDetectors,
        on_step: Callable[[StepEvidence], None] | None,
        *,
        pages: bool = True,
    ) -> None:
        self.rules, self._pages = rules, pages
        self._custom = custom or None
        self._on_step = on_step

    def observe(
        self,
        memory: LoopMemory,
        loops: list[Loop],
        event: Turn | ToolCall,
        place: tuple[int, int, float],
        spared: Collection[str] = (),
    ) -> Suspicion | None:
        """Take a step, keep the session's `loops` up to date, and return the loop if this step pages.

        `place` is the step's `seq`, number and time. A loop whose signature is in `spared` does not page.
        """
        seq, step, ts = place
        track = remember.agent(memory, event.agent or "", step)
        mark = Mark(seq, step, ts, track.spent)
        call, novelty = None, None
        if isinstance(event, ToolCall):
            call, judgement, alarm = self.observe_call(memory, track, event, mark)
        elif event.role == "assistant":
            novelty, judgement, alarm = self._observe_response(memory, track, event, mark)
        else:
            remember.reply(memory, measure_reply(event.text or "", memory, ts), loops, step)
            judgement, alarm = _NOTHING_TO_JUDGE, None
        memory.last_at = ts
        if self._custom and (found := self._custom.judge(memory, event)):
            alarm = track.turn_alarm = score.custom_alarm(found[0], mark)
            remember.clue(memory, track, mark, *found)
        page = None
        if loops and memory.is_looping:
            remember.follow_loops(memory, track, loops, judgement, alarm, call, mark)
        if alarm and alarm.pages and track.loop_seq is None and self._pages:
            loop = describe(memory, track, alarm, event.agent)
            if loop.signature in spared:
                remember.start_afresh(track, step)
            else:
                # One page for a session, however many of its agents go round together.
                page = None if memory.is_looping else loop
                remember.begin_loop(track, loops, loop, alarm, mark)
        alarm_left = track.call_alarm or track.turn_alarm
        memory.is_near_a_page = alarm_left is not None and alarm_left.nudges and alarm_left.level > 0
        if self._on_step:
            self._on_step(
                StepEvidence(
                    seq=seq,
                    reason=judgement.reason or (pattern_of(memory, track, alarm).replace("_", " ") if alarm else ""),
                    score=(alarm and alarm.level) or track.evidence.score / (self.rules.repeats - 1),
                    novelty=call.novelty if call else novelty,
                    repeat_of=call.like.mark.seq if call and call.like and judgement.pattern else None,
                    pattern=pattern_of(memory, track, alarm) if alarm else None,
                    limit=alarm.limit if alarm else "repeats",
                    paged=page is not None,
                )
            )
        return page

    def observe_call(
        self, memory: LoopMemory, track: Track, event: ToolCall, mark: Mark
    ) -> tuple[Call | None, Judgement, Alarm | None]:
        rules, tool_rules = self.rules, self._tool_rules(event.tool)
        if response := track.response:
            # What a call cost is what its response cost.
            mark = Mark(mark.seq, mark.step, mark.ts, response.spent)
        if tool_rules.exempt:
            remember.exempt_call(memory, track)
            return None, _EXEMPT, None
        call = Call(event, mark, memory, track, tool_rules.ignore_args)
        judgement = score.judge_call(call, rules, tool_rules)
        tally = score.weigh_call(call, judgement, rules, tool_rules)
        remember.call(call, judgement, tally)
        return call, judgement, tally.alarm

    def _observe_response(
        self, memory: LoopMemory, track: Track, turn: Turn, mark: Mark
    ) -> tuple[float | None, Judgement, Alarm | None]:
        rules, text = self.rules, turn.text or ""
        alarms = self._observe_signals(memory, track, turn, mark)
        if chant := find_chant(text):
            alarms.append(score.chant_alarm(chant, memory.request.text, mark, rules))
            remember.clue(memory, track, mark, "chanting", chant.sentence)
        novelty, judgement = None, _NOTHING_TO_JUDGE
        # Where no turn has ever had text, an absent text is unknown and not empty.
        is_talk = not turn.calls and (turn.text is not None or memory.has_text)
        if is_talk and (talk := remember.talk_so_far(memory, track)):
            message = measure_message(text, memory, talk)
            novelty, judgement = message.novelty, score.judge_message(message, talk, memory, rules)
            evidence, alarm = score.weigh_message(message, judgement, track, talk, rules)
            remember.message(memory, track, message, judgement, evidence, mark)
            alarms += filter(None, [alarm])
        remember.response(memory, track, turn, mark, max(alarms, key=attrgetter("level"), default=None))
        return novelty, judgement, track.turn_alarm

    def _observe_signals(self, memory: LoopMemory, track: Track, turn: Turn, mark: Mark) -> list[Alarm]:
        alarms = []
        if turn.progress is not None:
            seen = remember.progress(track, turn.progress, self.rules.min_progress_per_turn, mark)
            if seen.slow_turns:
                alarms.append(score.progress_alarm(seen, mark, self.rules))
                remember.clue(memory, track, mark, "no_progress", f"now at {turn.progress:.1%}")
        if turn.state is not None:
            seen = remember.state(track, signals.without_turn_counters(turn.state), mark)
            if seen.revisits:
                alarms.append(score.state_alarm(seen, mark, self.rules))
                remember.clue(memory, track, mark, "state_revisited", as_text(turn.state))
        return alarms

    def suspicion(self, memory: LoopMemory, agent: str | None) -> Suspicion | None:
        track = memory.tracks.get(agent or "")
        if track is None:
            return None
        alarms = (track.turn_alarm, track.call_alarm if track.response_calls else None)
        worth_a_nudge = [alarm for alarm in alarms if alarm and (alarm.nudges or alarm.pages)]
        alarm = max(worth_a_nudge, key=attrgetter("level"), default=None)
        return describe(memory, track, alarm, agent) if alarm and clues_of(memory, track, alarm) else None

    def futile_retry(self, memory: LoopMemory, agent: str | None, tool: str, args: Any) -> Suspicion | None:
        """The loop that the agent is being warned about, if this call, not yet made, is one of its calls."""
        track, tool_rules = memory.tracks.get(agent or ""), self._tool_rules(tool)
        alarm = track.call_alarm if track else None
        if not (track and alarm and alarm.nudges) or alarm.pattern or tool_rules.exempt:
            return None
        action, clues = (
            actions.read_action(tool, args, memory, tool_rules.ignore_args),
            clues_of(memory, track, alarm),
        )
        if action.arguments is None or not clues or clues[-1].pattern == "endless_poll":
            return None
        steps = [step for step in memory.steps if step.seed == track.seed and step.mark.step >= alarm.onset.step]
        is_futile = any(step.action == action.digest and not step.waits for step in steps)
        if not is_futile and clues[-1].pattern == "near_duplicate":
            recent = [step.gist for step in steps[-COMPARED_STEPS:] if step.tool == tool and step.gist]
            differences = (actions.compare(action.gist, gist) for gist in recent)
            is_futile = any(each.is_rewording and each.similarity >= self.rules.similarity for each in differences)
        return describe(memory, track, alarm, agent) if is_futile else None

    def _tool_rules(self, tool: str) -> ToolRules:
        tools = self.rules.tools
        if not tools:
            return _NO_TOOL_RULES
        return tools.get(tool) or next((tools[name] for name in tools if fnmatchcase(tool, name)), _NO_TOOL_RULES)
