"""Follows each agent of a session, and decides when a loop begins and when it is over."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

import msgspec

from stallwatch.config.detection import Rules, ToolRules
from stallwatch.detect.loops import call_alarms, turn_alarms
from stallwatch.detect.loops.call import Call, Finding, hash_text
from stallwatch.detect.loops.custom import CustomDetectors
from stallwatch.detect.loops.describe import describe, main_pattern
from stallwatch.detect.loops.judge import judge_call
from stallwatch.detect.loops.memory import Alarm, Limit, LoopMemory, Mark, Suspicion, Track
from stallwatch.detect.loops.requests import note_user_turn
from stallwatch.events import ToolCall, Turn, Waste

_NO_TOOL_RULES = ToolRules()
_MAX_AGENTS = 24
_AGENTS_IN_FULL = 2
_KEPT_RESPONSE_CHARS = 300

# Informative steps that end an episode. A target can be chased with a whole cycle of them between two checks.
_CALM_STEPS = 3
_CALM_STEPS_AFTER_TARGET = 12
# The agent that looped may never act again, so the others' progress ends its episode too, slowly.
_CALM_FROM_ANOTHER_AGENT = 0.1


class StepEvidence(msgspec.Struct, kw_only=True):
    """How one turn or call was judged. `score` is the evidence so far, where 1 pages."""

    seq: int
    reason: str
    score: float = 0.0
    novelty: float | None = None
    repeat_of: int | None = None
    pattern: str | None = None
    limit: Limit = "repeats"
    paged: bool = False


class LoopWatch:
    """The loop patterns under one task type's rules. `on_step` is told how each step was judged."""

    def __init__(self, rules: Rules, custom: CustomDetectors, on_step: Callable[[StepEvidence], None] | None) -> None:
        self.rules = rules
        self._custom = custom or None
        self._on_step = on_step

    def observe(
        self, memory: LoopMemory, event: Turn | ToolCall, seq: int, ts: float, waste: Waste
    ) -> Suspicion | None:
        """Take a step, and return the loop if this step pages."""
        track = memory.tracks.get(event.agent or "") or _new_track(memory, event.agent or "")
        track.last_seq = seq
        if len(memory.tracks) > _AGENTS_IN_FULL:
            sorted(memory.tracks.values(), key=attrgetter("last_seq"))[-_AGENTS_IN_FULL - 1].slim()
        previous_at, memory.last_at = memory.last_at, ts
        mark = Mark(seq, ts, memory.turns, memory.tokens, memory.cost_usd)
        finding: Finding | None
        if isinstance(event, ToolCall):
            finding, alarm = self._observe_call(memory, track, event, mark)
        elif event.role == "assistant":
            finding, alarm = self._observe_response(memory, track, event, mark)
        else:
            note_user_turn(memory, event.text or "", seq, ts - previous_at if previous_at else 0.0)
            finding, alarm = None, None
        if self._custom and (own := self._custom.judge(memory, event, mark)):
            alarm = track.turn_alarm = own
        if memory.is_looping:
            _follow_episode(memory, track, finding, alarm, mark, waste)
        loop = None
        if alarm and alarm.pages and not memory.is_looping:
            loop = _begin_episode(memory, track, alarm, event.agent, waste)
        if self._on_step:
            self._on_step(self._evidence(track, seq, finding, alarm, paged=loop is not None))
        return loop

    def suspicion(self, memory: LoopMemory, agent: str | None) -> Suspicion | None:
        track = memory.tracks.get(agent or "")
        if track is None:
            return None
        alarms = [track.turn_alarm]
        if track.response_calls:
            alarms.append(track.call_alarm or call_alarms.names_only_alarm(memory, track))
        alarm = _highest([alarm for alarm in alarms if alarm and (alarm.nudges or alarm.pages)])
        return describe(memory, track, alarm, agent) if alarm else None

    def futile_retry(self, memory: LoopMemory, agent: str | None, tool: str, args: Any) -> Suspicion | None:
        track = memory.tracks.get(agent or "")
        if track is None or track.call_alarm is None or (tool_rules := self._tool_rules(tool)).exempt:
            return None
        if not call_alarms.would_continue_loop(
            memory, track, tool, args, tool_rules.ignore_args, self.rules.similarity
        ):
            return None
        return describe(memory, track, track.call_alarm, agent)

    def _tool_rules(self, tool: str) -> ToolRules:
        tools = self.rules.tools
        if not tools:
            return _NO_TOOL_RULES
        return tools.get(tool) or next((tools[name] for name in tools if fnmatchcase(tool, name)), _NO_TOOL_RULES)

    def _observe_call(
        self, memory: LoopMemory, track: Track, event: ToolCall, mark: Mark
    ) -> tuple[Finding, Alarm | None]:
        if track.response:
            # What a call cost is what its response cost.
            mark = Mark(mark.seq, mark.ts, track.response.turns, track.response.tokens, track.response.cost_usd)
        elif not memory.has_turns:
            memory.turns += 1
        track.response_calls += 1
        tool_rules = self._tool_rules(event.tool)
        if tool_rules.exempt:
            track.talk = track.turn_alarm = track.call_alarm = None
            return Finding("the tool is exempt", novelty=None), None
        call = Call(event, mark, memory, track, self.rules, tool_rules)
        finding = judge_call(call)
        alarm = call_alarms.weigh_call(call, finding)
        call.remember()
        is_informative = finding.keep < 1
        if alarm or is_informative or not call.step.is_aside:
            track.call_alarm = alarm
        if track.talk:
            turn_alarms.take_back_talk(track, is_informative=is_informative)
        if track.turn_alarm and track.turn_alarm.limit != "stalled_turns":
            track.turn_alarm = None
        track.last_call_at, track.others_news = memory.last_at, memory.news
        memory.request.calls += 1
        memory.request.news += is_informative
        return finding, alarm

    def _observe_response(
        self, memory: LoopMemory, track: Track, turn: Turn, mark: Mark
    ) -> tuple[Finding | None, Alarm | None]:
        rules, text = self.rules, turn.text or ""
        memory.turns += 1
        memory.tokens += (turn.input_tokens or 0) + (turn.output_tokens or 0)
        memory.cost_usd += turn.cost_usd or 0.0
        memory.has_turns = True
        alarms = []
        if turn.progress is not None:
            alarms.append(turn_alarms.weigh_progress(track, turn.progress, mark, rules))
        if turn.state is not None:
            alarms.append(turn_alarms.weigh_state(memory, track, turn.state, mark, rules))
        if text:
            memory.has_text = True
            alarms.append(turn_alarms.weigh_chant(memory, text, mark, rules))
        finding = None
        if track.talk or not track.response_calls:
            finding, alarm = turn_alarms.weigh_talk(memory, track, turn, mark, rules)
            alarms.append(alarm)
        track.turn_alarm = _highest(alarms) if alarms else None
        track.response, track.response_text = mark, text[:_KEPT_RESPONSE_CHARS]
        track.response_calls, track.response_weight = 0, 0.0
        return finding, track.turn_alarm

    def _evidence(
        self, track: Track, seq: int, finding: Finding | None, alarm: Alarm | None, *, paged: bool
    ) -> StepEvidence:
        pattern = main_pattern(alarm.clues or track.calls.clues) if alarm else None
        finding = finding or Finding(pattern.replace("_", " ") if pattern else "", novelty=None)
        return StepEvidence(
            seq=seq,
            reason=finding.reason,
            score=alarm.level if alarm else track.calls.score / (self.rules.repeats - 1),
            novelty=finding.novelty,
            repeat_of=finding.like.mark.seq if finding.like else None,
            pattern=pattern,
            limit=alarm.limit if alarm else "repeats",
            paged=paged,
        )


def _highest(alarms: list[Alarm | None]) -> Alarm | None:
    return max(filter(None, alarms), key=attrgetter("level"), default=None)


def _new_track(memory: LoopMemory, agent: str) -> Track:
    if len(memory.tracks) >= _MAX_AGENTS:
        del memory.tracks[min(memory.tracks, key=lambda name: memory.tracks[name].last_seq)]
    track = memory.tracks[agent] = Track(hash_text(agent, 0), others_news=memory.news)
    return track


def _begin_episode(memory: LoopMemory, track: Track, alarm: Alarm, agent: str | None, waste: Waste) -> Suspicion:
    memory.is_looping, memory.looping_seed, memory.calm_steps = True, track.seed, 0.0
    loop = describe(memory, track, alarm, agent)
    is_target = alarm.limit == "custom" or (loop.pattern in ("unreachable_target", "same_error") and bool(alarm.clues))
    memory.calm_steps_needed = _CALM_STEPS_AFTER_TARGET if is_target else _CALM_STEPS
    waste.turns += loop.spent.turns
    waste.tokens += loop.spent.tokens
    waste.cost_usd += loop.spent.cost_usd
    return loop


def _follow_episode(
    memory: LoopMemory, track: Track, finding: Finding | None, alarm: Alarm | None, before: Mark, waste: Waste
) -> None:
    if alarm and (alarm.nudges or alarm.pages):
        memory.calm_steps = 0.0
    elif finding and finding.keep < 1:
        memory.calm_steps += 1 if track.seed == memory.looping_seed else _CALM_FROM_ANOTHER_AGENT
        memory.is_looping = memory.calm_steps < memory.calm_steps_needed
    if memory.calm_steps < 1:
        waste.turns += memory.turns - before.turns
        waste.tokens += memory.tokens - before.tokens
        waste.cost_usd += memory.cost_usd - before.cost_usd
