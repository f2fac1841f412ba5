import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from stallwatch import AgentPausedError, AgentStoppedError, Budget, ConfigError, Guard, guarded


@guarded
def adjust(row, dry_run=False):
    """Adjust a row."""
    return {"changed": []}


@guarded
async def lookup(name):
    await asyncio.sleep(0)
    return f"all about {name}"


def test_the_ladder():
    with Guard():
        assert adjust(7) == adjust(row=7) == {"changed": []}
        assert adjust(7, False).startswith('{"changed":[]}\n\n[stallwatch] You have called `adjust` 3 times')
        assert adjust(7).startswith("[stallwatch] This call was not run.")
        with pytest.raises(AgentPausedError):
            adjust(7)


def test_frameworks_can_still_read_the_function():
    assert (adjust.__name__, adjust.__doc__) == ("adjust", "Adjust a row.")
    assert list(inspect.signature(adjust).parameters) == ["row", "dry_run"]
    assert inspect.iscoroutinefunction(lookup)


def test_an_exception_passes_through_and_counts():
    guard = Guard()

    @guard.tool
    def fetch():
        raise PermissionError("denied")

    for _ in range(3):
        with pytest.raises(PermissionError):
            fetch()
    assert "was not run" in fetch()


def test_a_tool_that_returns_nothing_and_changes_its_arguments_can_loop():
    guard = Guard()

    @guard.tool
    def tidy(rows):
        rows.clear()

    assert [tidy([1, 2]) is None for _ in range(4)] == [True, True, False, False]
    assert len(guard.alerts) == 1


def test_a_wait_for_a_resume_times_out():
    with Guard(pause_timeout=0.1):
        for _ in range(4):
            adjust(7)
        with pytest.raises(AgentPausedError):
            adjust(7)


async def test_a_paused_task_lets_the_event_loop_run():
    async with Guard(pause_timeout=90) as guard:
        for _ in range(4):
            await lookup("ana")
        waiting = asyncio.create_task(lookup("ana"))
        await asyncio.sleep(0)
        assert not waiting.done()
        guard.resume("Ask about Bo.")
        assert await waiting == "all about ana\n\n[stallwatch] Resumed by the operator: Ask about Bo."


async def test_concurrent_tasks_keep_their_own_guards():
    async def task(calls):
        async with Guard() as guard:
            for number in range(calls):
                await lookup(number)
        return guard.usage.tool_calls

    assert await asyncio.gather(*map(task, (1, 2, 3))) == [1, 2, 3]


def test_threads_spend_exactly_the_budget():
    guard, ran = Guard(budget=Budget(tool_calls=150)), []

    @guard.tool
    def book(row):
        ran.append(row)
        return f"booked {row}"

    def attempt(row):
        with suppress(AgentStoppedError):
            book(row)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attempt, range(400)))
    assert len(ran) == guard.usage.tool_calls == 150


def test_a_generator_is_refused():
    def rows():
        yield 1

    with pytest.raises(ConfigError, match="generator"):
        guarded(rows)
