"""Builds valid events from an agent's raw values. A value that makes no sense is left out, never refused."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stallwatch.errors import ConfigError
from stallwatch.events import UNKNOWN, Budget, SessionStart, Status, ToolCall, Turn
from stallwatch.events.limits import MAX_COUNT, MAX_NAME_CHARS
from stallwatch.events.notices import without_notices
from stallwatch.events.text import clip_text
from stallwatch.events.values import as_text, parse_if_json
from stallwatch.guard.snapshot import snapshot


def start_event(session_id: str, task_type: str, labels: Mapping[str, object], budget: Budget | None) -> SessionStart:
    """Unlike the steps, these are the author's settings, so a wrong one is an error."""
    fields = {
        "session_id": as_text(snapshot(session_id)),
        "task_type": task_type,
        "labels": {key: name(value) or "" for key, value in labels.items() if value is not None},
        "budget": checked_budget(budget),
    }
    try:
        return msgspec.convert(fields, SessionStart)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Guard: {error}".replace("$.", "")) from None


def checked_budget(budget: Budget | None) -> Budget | None:
    if budget is None:
        return None
    if not isinstance(budget, Budget):
        raise ConfigError(f"a budget is written like Budget(turns=40), not {budget!r}")
    try:
        return msgspec.convert(budget.limits(), Budget, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Budget: {error}".replace("$.", "")) from None


def turn_event(
    role: str,
    text: Any,
    input_tokens: Any = None,
    output_tokens: Any = None,
    cost_usd: Any = None,
    progress: Any = None,
    state: Any = None,
) -> Turn:
    return Turn(
        session_id=UNKNOWN,
        role="user" if str(role).lower() in ("user", "human") else "assistant",
        text=optional_text(text),
        input_tokens=_count(input_tokens),
        output_tokens=_count(output_tokens),
        cost_usd=amount(cost_usd),
        progress=amount(progress, most=1.0),
        state=snapshot(state),
    )


def call_event(
    tool: Any, args: Any, result: Any = None, status: str = "ok", duration_ms: Any = None, call_id: Any = None
) -> ToolCall:
    return ToolCall(
        session_id=UNKNOWN,
        tool=name(tool) or UNKNOWN,
        args=snapshot(parse_if_json(args)),
        result=without_notices(snapshot(result)),
        status=_status(status, result),
        duration_ms=amount(duration_ms),
        call_id=name(call_id),
    )


def optional_text(value: Any) -> str | None:
    return None if value is None else as_text(snapshot(value))


def name(value: Any) -> str | None:
    return clip_text(optional_text(value) or "", MAX_NAME_CHARS) or None


def amount(value: Any, most: float = MAX_COUNT) -> float | None:
    if value is None:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    # NaN fails the comparison too.
    return min(number, most) if number >= 0 else None


def _count(value: Any) -> int | None:
    return None if (number := amount(value)) is None else int(number)


def _status(status: Any, result: Any) -> Status:
    word = str(status or "ok").lower()
    if word == "timeout" or isinstance(result, TimeoutError):
        return "timeout"
    return "ok" if word in ("ok", "success") and not isinstance(result, BaseException) else "error"
