"""Checks the message with which an assistant opens a conversation, where a prompt that forces tools loops first."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TypeVar, cast

from stallwatch.detect import framework_limit
from stallwatch.events.text import excerpt
from stallwatch.testing.deadline import await_within, run_within
from stallwatch.testing.replies import read_reply

T = TypeVar("T")

RISKY_TOOLS = ("save_*", "add_*", "update_*")
SAFE_TOOLS = ("load_*", "list_*", "check_environment")

_NAMESPACE = re.compile(r".*(?:__|[./:])")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|-")


def check_first_message(
    start: Callable[[], T | Awaitable[T]],
    *,
    timeout: float = 60.0,
    risky_tools: Collection[str] = RISKY_TOOLS,
    safe_tools: Collection[str] = SAFE_TOOLS,
    max_other_tools: int = 2,
    error_texts: Collection[str] = (),
) -> T:
    """Call `start`, sync or async, fail on any sign of a loop, and return what it returned.

    `start` returns a framework's result, a list of messages, or `(text, names of the tools called)`.
    `error_texts` adds to the frameworks' own loop errors.
    """
    __tracebackhide__ = True
    with _failing_on_loop_errors(error_texts):
        returned = run_within(start, timeout)
    _check_reply(returned, risky_tools, safe_tools, max_other_tools, error_texts)
    return cast(T, returned)


async def acheck_first_message(
    start: Callable[[], Awaitable[T]],
    *,
    timeout: float = 60.0,  # noqa: ASYNC109 (running out of time is a finding, not the caller's cancellation)
    risky_tools: Collection[str] = RISKY_TOOLS,
    safe_tools: Collection[str] = SAFE_TOOLS,
    max_other_tools: int = 2,
    error_texts: Collection[str] = (),
) -> T:
    """`check_first_message` on the running event loop, for an agent whose clients belong to it."""
    __tracebackhide__ = True
    with _failing_on_loop_errors(error_texts):
        returned = await await_within(start, timeout)
    _check_reply(returned, risky_tools, safe_tools, max_other_tools, error_texts)
    return cast(T, returned)


@contextmanager
def _failing_on_loop_errors(error_texts: Collection[str]) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except KeyboardInterrupt:
        raise
    # Also a test runner's skip, which is no `Exception`: a timeout that was turned into one must still fail.
    except BaseException as error:
        for cause in _causes(error):
            described = excerpt(f"{type(cause).__name__}: {cause}", 300)
            if _loop_error(str(cause), error_texts):
                raise AssertionError(f"The first message ended in a loop error: {described}") from error
            if any("Timeout" in kind.__name__ for kind in type(cause).__mro__):
                raise AssertionError(f"The first message timed out, a possible loop: {described}") from error
        raise


def _causes(error: BaseException) -> list[BaseException]:
    found = [error]
    for current in found:
        linked = [
            current.__cause__,
            current.__context__,
            *(current.exceptions if isinstance(current, BaseExceptionGroup) else ()),
        ]
        found += [cause for cause in linked if cause is not None and cause not in found]
    return found


def _check_reply(
    returned: object,
    risky_tools: Collection[str],
    safe_tools: Collection[str],
    allowed: int,
    error_texts: Collection[str],
) -> None:
    __tracebackhide__ = True
    reply = read_reply(returned)
    problems = [f"has a loop error: {found}" for text in reply.texts if (found := _loop_error(text, error_texts))][:1]
    # A tool named in full among the safe ones is an exception to a risky pattern.
    risky = [tool for tool in reply.tools if _matches(tool, risky_tools) and tool not in _each(safe_tools)]
    others = [tool for tool in reply.tools if tool not in risky and not _matches(tool, safe_tools)]
    if risky:
        problems.append(f"called a risky tool before the user had spoken: {_listed(risky)}")
    if len(others) > allowed:
        problems.append(
            f"made {len(others)} calls outside the safe set, over the limit of {allowed}: {_listed(others)}"
        )
    if not any(text.strip() for text in reply.texts):
        problems.append(f"has no text; the agent returned {excerpt(repr(returned))}")
    if problems:
        raise AssertionError("\n".join(f"The first message {problem}" for problem in problems))


def _loop_error(text: str, error_texts: Collection[str]) -> str | None:
    own = (error for error in _each(error_texts) if error.casefold() in text.casefold())
    return framework_limit(text, anywhere=True) or next(own, None)


def _matches(tool: str, patterns: Collection[str]) -> bool:
    """`save_*` also matches `saveNote` and `mcp__memory__save_note`."""
    spellings = (tool, _WORD_BOUNDARY.sub("_", _NAMESPACE.sub("", tool)).lower())
    return any(fnmatchcase(spelling, pattern) for pattern in _each(patterns) for spelling in spellings)


def _each(texts: Collection[str]) -> Collection[str]:
    """A lone string would be read letter by letter, and its `*` would match every tool."""
    return (texts,) if isinstance(texts, str) else texts


def _listed(tools: list[str]) -> str:
    return ", ".join(tool if calls == 1 else f"{tool} ({calls} times)" for tool, calls in Counter(tools).items())
