"""All that the guard says to a model. Every line has the prefix that detection ignores."""

from stallwatch.detect import Suspicion
from stallwatch.detect.budgets import format_amount
from stallwatch.events import Decision
from stallwatch.events.text import NOTICE_PREFIX

NOT_DONE = "The task is not done yet:"
ANOTHER_APPROACH = (
    "Try another approach: use a different tool, change the arguments in substance, "
    "or stop and tell the user what is in the way."
)


def notice(text: str) -> str:
    return "\n".join(f"{NOTICE_PREFIX} {line}" for line in text.splitlines() if line.strip())


def joined(*messages: str) -> str:
    return "\n".join(filter(None, messages))


def repetition(tools: list[str], repeats: int) -> str:
    if len(tools) == 1:
        return f"You have called `{tools[0]}` {repeats} times"
    return f"You have gone round the cycle {' -> '.join(f'`{tool}`' for tool in tools)} {repeats} times"


def nudge(loop: Suspicion) -> str:
    return notice(f"{describe(loop)} {ANOTHER_APPROACH}")


def blocked(loop: Suspicion) -> str:
    return notice(f"This call was not run. {describe(loop)} {ANOTHER_APPROACH}")


def paused(loop: Suspicion) -> str:
    return notice(f"Paused for a person to look at. {describe(loop)}")


def stopped(cause: str) -> str:
    return notice(f"Stop here. {cause} Make no more tool calls; report what you have done and what is left.")


def budget_spent(kind: str, limit: float) -> str:
    return stopped(f"The budget of {format_amount(kind, limit)} is spent.")


def half_spent(kind: str, used: float, limit: float) -> str:
    return notice(
        f"You have used {format_amount(kind, used)} of a budget of {format_amount(kind, limit)}. "
        "If the end is not in sight, ask the user for help now, and say what you have tried."
    )


def forecast(kind: str, limit: float, progress: float, expected: float) -> str:
    return notice(
        f"The task is {progress:.0%} done. At this rate it will be about {expected:.0%} done when the budget of "
        f"{format_amount(kind, limit)} runs out. Find a faster approach, or narrow the task."
    )


def ordered(decision: Decision) -> str:
    done = {"pause": "Paused", "resume": "Resumed", "stop": "Stopped"}[decision.action]
    return notice(f"{done} by {decision.by}" + (f": {decision.note}" if decision.note else "."))


def not_done(unmet: list[str], attempts_left: int) -> str:
    return notice(f"{NOT_DONE} {'; '.join(unmet)}. Attempts left: {attempts_left}.")


def attempts_spent(unmet: list[str], attempts: int) -> str:
    return stopped(f"The task is not done after {attempts} attempt{'s' * (attempts > 1)}: {'; '.join(unmet)}.")


def needs_confirmation(unmet: list[str]) -> str:
    return notice(f"Ask the user now, since nothing else is missing: {'; '.join(unmet)}.")


DONE = notice("The task is verified as done. Make no more tool calls, and give your final answer.")
ENDED = notice("This session has ended.")
NO_CALL_LEFT = notice("This call was not run: the calls already under way use up the budget.")

_FINDINGS = {"unreachable_target": "got no closer to the target", "same_reasoning": "given the same reason each time"}


def describe(loop: Suspicion) -> str:
    """Unlike the alert's summary it quotes no tool result, since the model would take that text for the guard's."""
    if not loop.tools:
        return loop.summary
    if loop.pattern in ("cycle", "same_tools") and len(loop.tools) > 1:
        return f"{repetition(loop.tools, loop.repeats)} and learned nothing new."
    finding = _FINDINGS.get(loop.pattern, "learned nothing new")
    tools = " and ".join(f"`{tool}`" for tool in loop.tools)
    return f"You have called {tools} {loop.repeats} times and {finding}."
