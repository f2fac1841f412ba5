"""Enforces verdicts around model calls and tool calls. The decorator and the adapters are thin layers on this."""

import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from stallwatch.events import Status
from stallwatch.events.text import NOTICE_PREFIX
from stallwatch.guard import notices
from stallwatch.guard.agent import AgentGuard, active_guard
from stallwatch.guard.verdict import CONTINUE, AgentHaltedError, Verdict

log = logging.getLogger("stallwatch.guard")

Result = TypeVar("Result")

_inner_runs = itertools.count(1)


def find_escort(guard: AgentGuard | None, tool: str | None = None) -> "Escort | None":
    """For the given guard, or else for the one whose `with` block is running. None if `tool` is guarded already."""
    active = active_guard.get()
    if guard is None or (active and active._session is guard._session and active._actor.shares):
        guard = active
    if guard is None:
        _warn_unguarded()
    return Escort(guard) if guard and not (tool and tool == guard._inside_tool) else None


@functools.cache
def _warn_unguarded() -> None:
    log.warning("An agent runs unguarded: run it inside `with Guard(...)`, or hand its guard to the adapter")


class Escort:
    def __init__(self, guard: AgentGuard) -> None:
        self.guard = guard

    def before_model(self) -> str:
        """Waits or raises if it must. Returns what the model has yet to be told."""
        return self._drain(self.guard.enforce(self.guard.before_turn()))

    async def abefore_model(self) -> str:
        return self._drain(await self.guard.aenforce(self.guard.before_turn()))

    def user_said(self, text: Any) -> None:
        # A new request clears the evidence, and neither our own objection nor a sub-agent's brief is one.
        is_ours = isinstance(text, str) and text.startswith(NOTICE_PREFIX)
        if not is_ours and self.guard._actor.name is None:
            self._keep(self.guard.turn(text, role="user"))

    def model_said(self, text: str, input_tokens: int | None, output_tokens: int | None, cost_usd: Any = None) -> None:
        verdict = self.guard.turn(text, input_tokens=input_tokens, output_tokens=output_tokens, cost_usd=cost_usd)
        # The next step raises on a stop. Kept, its text would reach a model that had been resumed since.
        if verdict.action != "stop":
            self._keep(verdict)

    def accepts_answer(self, answer: Any) -> bool:
        """Whether the run may end here. If not, the reason is the next thing that the model is told."""
        verdict = self.guard.claim_done(answer)
        self._drain(CONTINUE)
        if verdict.action == "nudge":
            self._keep(verdict)
        return verdict.action != "nudge"

    def has_objection(self) -> bool:
        return notices.NOT_DONE in self.guard._unsaid

    def refusal(self, tool: str, args: Any) -> str:
        """The notice for a call that is blocked, or nothing. A halt is left to `admit`."""
        verdict = self.guard.before_call(tool, args)
        if verdict.action == "block":
            return self._drain(verdict)
        self._keep(verdict)
        return ""

    def call(self, tool: str, args: Any, call_id: str | None = None) -> "EscortedCall":
        return EscortedCall(self, tool, args, call_id)

    def tool_returned(self, tool: str, args: Any, result: Any, status: Status = "ok") -> None:
        """Record a call that the framework made without asking."""
        self._keep(self.guard.tool_call(tool, args, result, status=status))

    def postpone(self, message: str) -> None:
        self._keep(Verdict("nudge", message))

    def _keep(self, verdict: Verdict) -> None:
        """A halt is enforced at the next step, so that no finished result is thrown away."""
        with self.guard._session.lock:
            if verdict.action == "pause":
                self.guard._session.referee.make_pause_binding(self.guard._actor)
            elif verdict.message not in self.guard._unsaid:
                self.guard._unsaid = notices.joined(self.guard._unsaid, verdict.message)

    def _drain(self, verdict: Verdict) -> str:
        with self.guard._session.lock:
            self._keep(verdict)
            unsaid, self.guard._unsaid = self.guard._unsaid, ""
            return unsaid


class EscortedCall:
    """`admit`, then `run`, then `finish`. `notice` is the text to put in the result, or in its place if refused."""

    def __init__(self, escort: Escort, tool: str, args: Any, call_id: str | None) -> None:
        self.notice = ""
        self._escort, self._guard = escort, escort.guard
        self._tool, self._args, self._call_id = tool, args, call_id
        self._started_at = 0.0

    def admit(self) -> bool:
        while (verdict := self._ask()).halts:
            self._escort._keep(self._guard.enforce(verdict))
        return verdict.action != "block"

    async def aadmit(self) -> bool:
        while (verdict := self._ask()).halts:
            self._escort._keep(await self._guard.aenforce(verdict))
        return verdict.action != "block"

    def run(self, work: Callable[[], Result], not_failures: tuple[type[BaseException], ...] = ()) -> Result:
        """An exception is recorded as the call's result, unless it is one that a framework uses for control."""
        try:
            with self._inner_guard():
                return work()
        except BaseException as error:
            self._fail(error, not_failures)
            raise

    async def arun(
        self, work: Callable[[], Awaitable[Result]], not_failures: tuple[type[BaseException], ...] = ()
    ) -> Result:
        try:
            async with self._guard.deadline():
                with self._inner_guard():
                    return await work()
        except BaseException as error:
            self._fail(error, not_failures)
            raise

    def finish(self, result: Any, status: Status = "ok") -> None:
        duration_ms = (time.monotonic() - self._started_at) * 1000
        # To the core, no result means an unknown one. Here it is known that the tool returned nothing.
        known = "" if result is None and status == "ok" else result
        verdict = self._guard.tool_call(
            self._tool, self._args, known, status=status, duration_ms=duration_ms, call_id=self._call_id
        )
        self.notice = self._escort._drain(verdict)

    def embed(self, result: Result) -> Result | str:
        return Verdict("nudge", self.notice).embed(result)

    def embed_if_plain(self, result: Result) -> Result | str:
        """An image or another rich result would be spoilt as text, so its notice is postponed."""
        if self.notice and not _is_plain(result):
            self.postpone_notice()
            return result
        return self.embed(result)

    def postpone_notice(self) -> None:
        """For a result that has no room for the notice: it goes with whatever the model is shown next."""
        self._escort.postpone(self.notice)

    def _inner_guard(self) -> AgentGuard:
        """An agent that runs inside a tool is a sub-agent, and each such run has its own loops."""
        inner = self._guard.sub_agent(f"{self._tool}#{next(_inner_runs)}")
        inner._inside_tool = self._tool
        return inner

    def _ask(self) -> Verdict:
        with self._guard._session.lock:
            verdict = self._guard.before_call(self._tool, self._args)
            if verdict.action == "block":
                self.notice = self._escort._drain(verdict)
            elif not verdict.halts:
                self._escort._keep(verdict)
                # Counted at once, so that parallel calls cannot all take the last place in the budget.
                self._started_at = time.monotonic()
                for allowance in self._guard._allowances:
                    allowance.admit_call()
            return verdict

    def _fail(self, error: BaseException, not_failures: tuple[type[BaseException], ...]) -> None:
        if isinstance(error, not_failures):
            with self._guard._session.lock:
                for allowance in self._guard._allowances:
                    allowance.admitted -= 1
            return
        if isinstance(error, Exception) and not isinstance(error, AgentHaltedError):
            self.finish(error, "error")
        else:
            # Cancelled, as a caller's own time-out does it, or cut short by the guard.
            self.finish("The call was cut short.", "timeout")
        self.postpone_notice()


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)
