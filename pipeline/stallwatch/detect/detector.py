"""The detection core: a session's state and one event in, alerts out. No I/O, no clock, no randomness."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from stallwatch.config.detection import DetectionConfig, Rules
from stallwatch.detect import ledger, numbering, session_alerts
from stallwatch.detect.baselines import Baselines, find_excess
from stallwatch.detect.budgets import extend_budget, find_overspend, format_amount
from stallwatch.detect.limit_texts import framework_limit
from stallwatch.detect.loops import LoopMemory, LoopWatch, StepEvidence, Suspicion
from stallwatch.detect.loops.custom import CustomDetectors
from stallwatch.detect.state import MAX_LOOPS, SessionState
from stallwatch.events import Alert, Budget, Decision, Event, SessionEnd, SessionStart, ToolCall, Turn
from stallwatch.events.records import POLICY
from stallwatch.prices import PriceList

# In `raised`: a length anomaly has been reported, and has not yet asked for a pause.
_REPORTED_AS_LONG = "long"
# An agent got out after a nudge once this many steps have earned no other.
_STEPS_OUT_OF_A_NUDGE = 8
_MAX_SPARED = 8


class Detector:
    """Holds the config and baselines. All that changes is in the `SessionState` handed to each call."""

    def __init__(
        self,
        config: DetectionConfig | None = None,
        baselines: Baselines | None = None,
        on_step: Callable[[StepEvidence], None] | None = None,
        *,
        pages_loops: bool = True,
        prices: bool = True,
    ) -> None:
        """With `pages_loops` off, evidence rises as far as it will, which is what calibration needs to know.

        With `prices` off, only reported costs count, and the price table is never loaded.
        """
        self.config = config or DetectionConfig()
        self.baselines = baselines
        self._prices = PriceList(self.config.prices) if prices else None
        custom = CustomDetectors(self.config.detectors)
        self._default_watch = LoopWatch(self.config.rules_for(""), custom, on_step, pages=pages_loops)
        self._watches = {
            name: LoopWatch(self.config.rules_for(name), custom, on_step, pages=pages_loops)
            for name in self.config.task_types
        }

    def rules(self, state: SessionState) -> Rules:
        return self._watch(state).rules

    def budget(self, state: SessionState) -> Budget | None:
        """The session's own budget, or else the one configured for its task type."""
        return state.budget or self.rules(state).budget

    def priced(self, state: SessionState, event: Event) -> Event:
        """The event itself, or a copy with the cost that its model and tokens come to."""
        if not (self._prices and isinstance(event, Turn) and event.cost_usd is None):
            return event
        cost = self._prices.cost(event, state.labels.get("model"), event.ts or state.last_event_at)
        return event if cost is None else replace(event, cost_usd=cost)

    def observe(self, state: SessionState, event: Event, arrived_at: float, *, baselines: bool = True) -> list[Alert]:
        """Take one event. Its `seq` and `ts` are settled on the event, as `numbering` says. A copy changes nothing."""
        previous_seq = state.last_seq
        if not (admitted := numbering.admit(state, event, arrived_at)):
            return []
        if (key := getattr(event, "dedup_key", None)) and numbering.repeats_a_key(state, key):
            return []
        (seq, ts), event = admitted, self.priced(state, event)
        watch = self._watch(state)
        state.unpack()
        alerts: list[Alert] = []
        # Two processes that write to one session each number their own events.
        if is_latest := seq > previous_seq or ts > state.last_event_at:
            alerts += self._end_silence(state, event, previous_seq, ts - state.last_event_at)
        state.last_heard_at, state.expired = arrived_at, False
        ledger.record(state, event, ts, is_latest=is_latest)
        if isinstance(event, SessionEnd):
            alerts += self._judge_end(state, event, seq, ts) if state.ended else []
        elif not isinstance(event, SessionStart) and not state.ended:
            alerts += self._judge_step(watch, state, event, seq, ts)
            if baselines and self.baselines:
                alerts += self.judge_length(state, seq, ts, is_repeating=self.is_repeating(state))
        return alerts

    def tick(self, state: SessionState, now: float) -> list[Alert]:
        """Let time pass without an event. `now` is on the clock that gave `arrived_at`."""
        silent_seconds = now - state.last_heard_at
        alerts: list[Alert] = []
        if state.is_open and state.events:
            if state.agents_move and not (state.held or state.is_waiting):
                alerts += self._judge_budget(state, state.last_seq, state.last_event_at, silent_seconds)
            if silent_seconds >= self.rules(state).silence_seconds:
                alerts += self._time_out(state, state.last_seq)
        self.age(state, now)
        return alerts

    def age(self, state: SessionState, now: float) -> None:
        """The part of a tick that raises nothing: let go of what a session that has gone quiet no longer needs."""
        silent_seconds = now - state.last_heard_at
        if state.ended:
            _forget_finished_work(state, silent_seconds)
        elif state.is_open and state.events and silent_seconds >= self.config.expire_seconds:
            state.expired, state.memory, state.packed_memory = True, None, b""
            state.revision += 1

    def apply(self, state: SessionState, decision: Decision) -> None:
        """Take a pause, stop or resume. A copy or an older decision does nothing."""
        if decision.ts <= state.last_decision_at:
            return
        state.last_decision_at = decision.ts
        state.revision += 1
        is_held_by_a_person = state.held and not state.held_by_policy
        if decision.by != POLICY:
            state.held, state.held_by_policy = decision.action != "resume", False
            if not state.held:
                self._resume(state, decision)
        elif not is_held_by_a_person:
            is_overtaken = decision.step is not None and decision.step < state.asked_step
            state.held = state.held_by_policy = decision.action != "resume" and not is_overtaken

    def _resume(self, state: SessionState, decision: Decision) -> None:
        """Drop the old evidence, and measure length and silence from here."""
        if decision.not_a_loop:
            state.spared = [*state.spared[1 - _MAX_SPARED :], decision.not_a_loop]
        elif state.memory and state.memory.is_looping:
            state.after_resumes = state.after_resumes.opened()
        state.memory, state.packed_memory = None, b""
        state.resumes += 1
        state.longest_request, state.length_from = state.longest_so_far(), state.own_usage()
        state.last_heard_at, state.is_waiting = max(state.last_heard_at, decision.ts), True
        state.raised.clear()
        budget = self.budget(state)
        if budget and decision.extra_budget:
            budget = state.budget = extend_budget(budget, decision.extra_budget)
            state.is_budget_extended = True
        if budget and find_overspend(state, budget):
            state.raised.append("budget_exhausted")

    def suspicion(self, state: SessionState, agent: str | None = None) -> Suspicion | None:
        """The loop that the agent's latest step belongs to, once it is worth a nudge. None after a change of course."""
        loop = self._watch(state).suspicion(state.memory, agent) if state.memory else None
        return loop if loop and loop.signature not in state.spared else None

    def futile_retry(self, state: SessionState, tool: str, args: Any, agent: str | None = None) -> Suspicion | None:
        """The loop that this call, not yet made, would continue. Changes nothing."""
        loop = self._watch(state).futile_retry(state.memory, agent, tool, args) if state.memory else None
        return loop if loop and loop.signature not in state.spared else None

    def judge_length(self, state: SessionState, seq: int, ts: float, *, is_repeating: bool = False) -> list[Alert]:
        """Compare the current request with its task type's baseline. After a resume it is measured from there.

        Hard tasks are long too, so past the multiple of the median a person is only told. The alert asks for a pause
        once the request is also longer than nearly every completed one, or the agent `is_repeating` itself.
        """
        if self.baselines is None or "turn_count_anomaly" in state.raised:
            return []
        baseline = self.baselines.at(state.task_type, ts)
        if baseline is None or baseline.sessions < self.config.baseline_min_sessions:
            return []
        excess = find_excess(state, baseline, self.rules(state).turn_multiple)
        if excess is None:
            return []
        was_reported = _REPORTED_AS_LONG in state.raised
        if excess.is_beyond_nearly_all or is_repeating:
            state.raised.append("turn_count_anomaly")
        elif was_reported:
            return []
        else:
            state.raised.append(_REPORTED_AS_LONG)
        if was_reported and state.held:
            return []
        return [session_alerts.turn_count_anomaly(state, seq, ts, excess, baseline, is_repeating, was_reported)]

    def is_repeating(self, state: SessionState) -> bool:
        """Whether an agent's latest step is worth a nudge."""
        return state.memory is not None and state.memory.is_near_a_page and not state.spared

    def _judge_step(
        self, watch: LoopWatch, state: SessionState, event: Turn | ToolCall, seq: int, ts: float
    ) -> list[Alert]:
        alerts = []
        if state.memory is None:
            state.memory = LoopMemory()
        if loop := watch.observe(state.memory, state.loops, event, (seq, state.steps, ts), state.spared):
            alerts.append(session_alerts.stuck_in_loop(state, seq, ts, loop))
            state.stuck, state.loops[-1].alert_id = True, alerts[0].alert_id
            _close_recoveries(state, got_out=False)
        elif state.is_nudged and self.is_repeating(state) and not state.memory.is_looping:
            state.after_nudges, state.steps_since_nudge = state.after_nudges.opened(), 0
        elif state.after_nudges.is_open:
            state.steps_since_nudge += 1
            if state.steps_since_nudge >= _STEPS_OUT_OF_A_NUDGE:
                state.after_nudges = state.after_nudges.closed(got_out=True)
        if len(state.loops) > MAX_LOOPS:
            state.earlier_waste = state.earlier_waste.plus([state.loops.pop(0)])
        if text := _text_of(event):
            alerts += self._judge_limit_text(state, text, seq, ts)
        if state.budget or watch.rules.budget:
            alerts += self._judge_budget(state, seq, ts)
        return alerts

    def _watch(self, state: SessionState) -> LoopWatch:
        return self._watches.get(state.task_type, self._default_watch)

    def _end_silence(self, state: SessionState, event: Event, previous_seq: int, seconds: float) -> list[Alert]:
        """A session that goes on after a silence was most likely waiting for a person. One that gives up was not."""
        alerts = []
        gives_up = isinstance(event, SessionEnd) and event.outcome not in ("completed", "suspended")
        if gives_up and not state.is_waiting and seconds >= self.rules(state).silence_seconds:
            alerts = self._time_out(state, previous_seq)
        if "timed_out" in state.raised:
            state.raised.remove("timed_out")
        if state.ended:
            _forget_finished_work(state, seconds)
        return alerts

    def _time_out(self, state: SessionState, seq: int) -> list[Alert]:
        if state.ended or state.held or not state.agents_move or "timed_out" in state.raised:
            return []
        state.raised.append("timed_out")
        state.revision += 1
        return [session_alerts.timed_out(state, seq, self.rules(state).silence_seconds)]

    def _judge_budget(self, state: SessionState, seq: int, ts: float, silent_seconds: float = 0.0) -> list[Alert]:
        budget = self.budget(state)
        if budget is None or not (over := find_overspend(state, budget, silent_seconds)):
            return []
        if silent_seconds and over.name == "seconds":
            ts += over.limit - state.spent("seconds")
        summary = f"Spent {over.describe()} without completing."
        return _exhaust(state, seq, ts, summary, reason="budget", budget=over.name, used=over.used, limit=over.limit)

    def _judge_limit_text(self, state: SessionState, text: str, seq: int, ts: float) -> list[Alert]:
        if not (message := framework_limit(text)):
            return []
        summary = f"Hit its framework's own limit: {message}"
        return _exhaust(state, seq, ts, summary, reason="framework_limit", message=message)

    def _judge_end(self, state: SessionState, end: SessionEnd, seq: int, ts: float) -> list[Alert]:
        _close_recoveries(state, got_out=end.outcome == "completed")
        if end.outcome == "budget_exhausted":
            summary = f"Ran out of budget after {format_amount('turns', state.spent('turns'))} without completing."
            return _exhaust(state, seq, ts, summary, reason="outcome")
        alerts = self._judge_limit_text(state, end.summary or "", seq, ts)
        return alerts if end.outcome == "completed" else alerts + self._judge_budget(state, seq, ts)


def _forget_finished_work(state: SessionState, quiet_seconds: float) -> None:
    """Whatever wakes a completed session after a while, such as a schedule, is new work. An answer is not."""
    if state.outcome == "completed" and state.memory and not state.memory.may_go_on_after(quiet_seconds):
        state.memory = None


def _close_recoveries(state: SessionState, *, got_out: bool) -> None:
    state.after_nudges = state.after_nudges.closed(got_out=got_out)
    state.after_resumes = state.after_resumes.closed(got_out=got_out)


def _exhaust(state: SessionState, seq: int, ts: float, summary: str, **evidence: Any) -> list[Alert]:
    if "budget_exhausted" in state.raised:
        return []
    state.raised.append("budget_exhausted")
    state.budget_exhausted = True
    state.revision += 1
    return [session_alerts.budget_exhausted(state, seq, ts, summary, **evidence)]


def _text_of(event: Turn | ToolCall) -> str:
    if isinstance(event, Turn):
        return (event.text or "") if event.role == "assistant" else ""
    return event.result if isinstance(event.result, str) else ""
