"""Guards a plain function that an agent uses as a tool."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stallwatch.errors import ConfigError
from stallwatch.guard.agent import AgentGuard
from stallwatch.guard.escort import EscortedCall, find_escort
from stallwatch.guard.snapshot import snapshot

Tool = TypeVar("Tool", bound=Callable[..., Any])


def guarded(function: Tool) -> Tool:
    """Make a sync or async tool obey the guard whose `with` block is running.

    With a warning, the result comes back as text with the warning below it. A blocked call returns the warning
    alone. A pause waits or raises, and a stop raises.
    """
    return guard_function(function, None)


def guard_function(function: Tool, guard: AgentGuard | None) -> Tool:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"`{name}` is a generator, so it has no one result to judge; report it with guard.tool_call")
    signature = inspect.signature(function)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> EscortedCall | None:
        escort = find_escort(guard, name)
        # A snapshot, because the tool may change its arguments.
        return escort.call(name, snapshot(_by_name(signature, args, kwargs))) if escort else None

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if (call := begin(args, kwargs)) is None:
            return function(*args, **kwargs)
        return _finish(call, call.run(lambda: function(*args, **kwargs))) if call.admit() else call.notice

    @functools.wraps(function)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        if (call := begin(args, kwargs)) is None:
            return await function(*args, **kwargs)
        return _finish(call, await call.arun(lambda: function(*args, **kwargs))) if await call.aadmit() else call.notice

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    return cast(Tool, arun if is_async else run)


def _finish(call: EscortedCall, result: Any) -> Any:
    call.finish(result)
    return call.embed(result)


def _by_name(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The same for `f(7)` and `f(row=7)`."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        # The call will fail in the same way, and that is recorded.
        return {"args": args, **kwargs}
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name not in ("self", "cls")}
