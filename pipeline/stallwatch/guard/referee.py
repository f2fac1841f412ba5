"""Turns what detection finds into verdicts. Like the core it has no I/O, no clock and no lock."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec
from msgspec import field
from msgspec.structs import replace

from stallwatch.config import Config
from stallwatch.config.alerting import WOULD_HAVE
from stallwatch.detect import Detector, SessionState, Suspicion, ledger
from stallwatch.events import Action, Alert, Decision, Event, Outcome, ToolCall, Turn
from stallwatch.events.times import to_datetime
from stallwatch.guard import notices
from stallwatch.guard.allowance import CALL_KINDS, Allowance
from stallwatch.guard.verdict import CONTINUE, Verdict

_MAX_ALERTS = 100
_MAX_AGENTS = 256

_LIMIT_REASONS = ("budget", "framework_limit", "attempts")
_ANY_PAGE = Alert(alert_id="", severity="P1", kind="stuck_in_loop", ts=to_datetime(0), summary="", action="pause")


class LoopPause(msgspec.Struct):
    """One agent's pause for a loop. It is dropped when the agent changes course."""

    verdict: Verdict
    # A loop of calls is left only by another call, and not by the words before it.
    of_calls: bool


class Standing(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that the referee remembers of a session."""

    allowance: Allowance
    pauses: dict[str, LoopPause] = field(default_factory=dict)
    # A pause or stop that binds every agent of the session until a resume.
    hold: Verdict | None = None
    # A resume's note, until a verdict has carried it to the model.
    note: str = ""
    failed_attempts: int = 0
    # The latest step was a final answer that the guard accepted.
    answered: bool = False


class Actor(NamedTuple):
    """Who takes a step, and the budgets that it draws on besides the session's."""

    name: str | None = None
    shares: tuple[Allowance, ...] = ()


class Referee:
    def __init__(self, config: Config, standing: Standing, report: Callable[[Event], None]) -> None:
        self.standing = standing
        self.alerts: list[Alert] = []
        self._policy = config.policy
        self._detector = Detector(config.detection)
        self._report = report

    @property
    def state(self) -> SessionState:
        return self.standing.allowance.state

    def record(self, actor: Actor, event: Event, now: float) -> list[Alert]:
        """Count an event, report it and pass it to detection. Reporting sets its `seq` and applies the limits."""
        event.session_id, event.agent, event.ts = self.state.session_id, actor.name, now
        self._report(event)
        alerts = self._detector.observe(self.state, event, now)
        if alerts:
            self.alerts = [*self.alerts, *map(self._policy.apply, alerts)][-_MAX_ALERTS:]
        for share in actor.shares:
            ledger.record(share.state, event, now, is_latest=True)
        return alerts

    def take_step(self, actor: Actor, step: Turn | ToolCall, now: float, *, blocked: bool = False) -> Verdict | None:
        """Record a step. Returns the nudge that it earns; `verdict` says whether something outranks that."""
        if self.state.ended:
            return None
        if isinstance(step, Turn):
            self._begin_turn(actor, step, now)
        self.standing.answered = False
        alerts = self.record(actor, step, now)
        if isinstance(step, Turn) and step.progress is not None:
            self._allowances(actor)[-1].note_progress(step.progress)
        for alert in alerts:
            self._act_on(alert)
        return self._climb(actor, step, alerts, blocked)

    def verdict(self, actor: Actor, now: float, nudge: Verdict | None = None) -> Verdict:
        """The most serious thing that there is to say now."""
        if halt := self.halt(actor, now):
            return halt
        if nudge is None:
            warnings = (allowance.take_warning(now) for allowance in self._allowances(actor))
            nudge = next(filter(None, warnings), CONTINUE)
        return self.with_note(nudge)

    def before_turn(self, actor: Actor, now: float) -> Verdict:
        halt = self.halt(actor, now)
        if halt and not self._may_have_last_word(actor, halt):
            return halt
        return self.with_note(CONTINUE)

    def before_call(self, actor: Actor, call: ToolCall, now: float) -> Verdict:
        if halt := self._binding_halt(actor, now, call.tool):
            return halt
        loop = self._detector.futile_retry(self.state, call.tool, call.args, actor.name)
        if loop is None or self._loop_policy() not in ("pause", "stop"):
            has_room = all(allowance.has_room_for_call() for allowance in self._allowances(actor))
            return self.with_note(CONTINUE if has_room else Verdict("block", notices.NO_CALL_LEFT, "budget"))
        if halt := self.halt(actor, now):
            return halt
        call.result, call.status = notices.blocked(loop), "error"
        self.take_step(actor, call, now, blocked=True)
        return self.halt(actor, now) or self.with_note(Verdict("block", call.result, "loop"))

    def halt(self, actor: Actor, now: float) -> Verdict | None:
        """The pause or stop that is in force for this agent."""
        if halt := self._binding_halt(actor, now):
            return halt
        pause = self.standing.pauses.get(actor.name or "")
        return self._with_result(actor, pause.verdict) if pause else None

    def hold(self, verdict: Verdict) -> None:
        """Bind the whole session. A stop is never weakened to a pause, and nothing undoes a verified result."""
        held = self.standing.hold
        if held is None or _strength(verdict) > _strength(held):
            self.standing.hold = verdict

    def make_pause_binding(self, actor: Actor) -> None:
        """A pause that is only advice ends with a change of course. One that has been enforced needs a person."""
        if pause := self.standing.pauses.get(actor.name or ""):
            self.hold(pause.verdict)

    def obey(self, decision: Decision) -> None:
        if decision.ts <= self.state.last_decision_at:
            return
        self._detector.apply(self.state, decision)
        if decision.action != "resume":
            self.hold(Verdict(decision.action, notices.ordered(decision), "order"))
            return
        standing = self.standing
        if standing.hold and standing.hold.reason != "done":
            standing.hold = None
        standing.pauses.clear()
        standing.allowance.spent, standing.allowance.had_last_word, standing.failed_attempts = None, False, 0
        if decision.note:
            standing.note = notices.joined(standing.note, notices.ordered(decision))

    def accept_answer(self) -> None:
        # An answer given because the guard said to stop is only a partial result.
        self.standing.answered = not self.standing.allowance.had_last_word

    def outcome(self) -> Outcome | None:
        """The outcome that the guard's own verdicts have settled, if they have."""
        standing, hold = self.standing, self.standing.hold
        if hold and hold.reason == "done":
            return "completed"
        if hold and hold.reason in _LIMIT_REASONS:
            return "budget_exhausted"
        if standing.answered:
            return "completed"
        if standing.allowance.spent:
            return "budget_exhausted"
        return "abandoned" if hold or "" in standing.pauses else None

    def with_note(self, verdict: Verdict) -> Verdict:
        note, self.standing.note = self.standing.note, ""
        if not note:
            return verdict
        return replace(verdict, message=notices.joined(note, verdict.message), reason=verdict.reason or "order")

    def _allowances(self, actor: Actor) -> tuple[Allowance, ...]:
        return self.standing.allowance, *actor.shares

    def _binding_halt(self, actor: Actor, now: float, next_tool: str | None = None) -> Verdict | None:
        halt = self.standing.hold
        if halt is None or halt.action == "pause":
            limits = (allowance.check_limits(now, next_tool) for allowance in self._allowances(actor))
            halt = next(filter(None, limits), halt)
        if self.state.ended and not (halt and halt.action == "stop"):
            halt = Verdict("stop", notices.ENDED, "ended")
        return self._with_result(actor, halt) if halt else None

    def _with_result(self, actor: Actor, halt: Verdict) -> Verdict:
        return replace(halt, partial_result=ledger.partial_result(self._allowances(actor)[-1].state))

    def _may_have_last_word(self, actor: Actor, halt: Verdict) -> bool:
        """One more turn is allowed for the final answer, when the stop is only about making more calls."""
        allowances = self._allowances(actor)
        if allowances[-1].had_last_word or self.state.ended or halt.reason not in ("done", *_LIMIT_REASONS):
            return False
        if halt.reason == "budget" and self.standing.hold:
            return False  # It is paused as well.
        return all(allowance.spent in (None, *CALL_KINDS) for allowance in allowances)

    def _begin_turn(self, actor: Actor, turn: Turn, now: float) -> None:
        standing, hold = self.standing, self.standing.hold
        if turn.role == "assistant":
            allowances = self._allowances(actor)
            is_stopped = hold is not None and hold.action == "stop"
            allowances[-1].had_last_word = is_stopped or any(allowance.spent for allowance in allowances)
        elif actor.name is None and hold and hold.action == "pause" and hold.reason == "loop":
            # The person that the pause was waiting for has spoken.
            standing.hold = None
            standing.pauses.clear()

    def _act_on(self, alert: Alert) -> None:
        if alert.evidence.get("reason") == "framework_limit":
            self.hold(Verdict("stop", notices.stopped(alert.summary), "framework_limit"))

    def _climb(self, actor: Actor, step: Turn | ToolCall, alerts: list[Alert], blocked: bool) -> Verdict | None:
        pauses, agent = self.standing.pauses, actor.name or ""
        is_response = isinstance(step, Turn) and step.role == "assistant"
        if agent in pauses and not (is_response and pauses[agent].of_calls):
            del pauses[agent]
        page = next((alert for alert in alerts if alert.kind == "stuck_in_loop"), None)
        loop = self._detector.suspicion(self.state, actor.name)
        if loop is None and page:
            loop = msgspec.convert({**page.evidence, "summary": page.summary}, Suspicion)
        if loop is None or (isinstance(step, Turn) and step.role == "user") or self._loop_policy() == "observe":
            return None
        # A block is a rung of its own: where it raises the P1, the model still gets to read it.
        if (page and not blocked) or (loop.paged and not page):
            self._halt_loop(agent, loop, of_calls=not is_response)
        return Verdict("nudge", notices.nudge(loop), "loop")

    def _halt_loop(self, agent: str, loop: Suspicion, *, of_calls: bool) -> None:
        action, pauses = self._loop_policy(), self.standing.pauses
        if action == "stop":
            self.hold(Verdict("stop", notices.stopped(notices.describe(loop)), "loop"))
        elif action == "pause":
            pauses[agent] = LoopPause(Verdict("pause", notices.paused(loop), "loop"), of_calls)
            if len(pauses) > _MAX_AGENTS:
                del pauses[next(iter(pauses))]

    def _loop_policy(self) -> Action | Literal["observe"]:
        """What the policy will do about a P1 here. The rungs below the P1 need to know before there is one."""
        page = self._policy.apply(replace(_ANY_PAGE, task_type=self.state.task_type))
        return "observe" if WOULD_HAVE in page.evidence else page.action


def _strength(hold: Verdict) -> tuple[bool, bool, bool]:
    return hold.reason == "done", hold.action == "stop", hold.action == "pause" and hold.reason == "order"
