"""Runs an agent that may never return."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait


def run_within(start: Callable[[], object], seconds: float) -> object:
    """Call a sync or async `start` in a thread, and raise `TimeoutError` if it is not back in time."""
    outcome: Future[object] = Future()

    def run() -> None:
        try:
            returned = start()
            outcome.set_result(asyncio.run(_await(returned, seconds)) if inspect.isawaitable(returned) else returned)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
    thread.start()
    if wait([outcome], seconds).done:
        return outcome.result()
    # Left alone, a looping agent would go on calling a paid model until the test run ends.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    raise _too_late(seconds)


async def await_within(start: Callable[[], Awaitable[object]], seconds: float) -> object:
    """Await `start` on the running loop. An agent that swallows its cancellation is still late."""
    task = asyncio.ensure_future(start())
    try:
        finished, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()
    if not finished:
        raise _too_late(seconds)
    return task.result()


async def _await(pending: Awaitable[object], seconds: float) -> object:
    return await await_within(lambda: pending, seconds)


def _too_late(seconds: float) -> TimeoutError:
    return TimeoutError(f"no reply within {seconds:g} s")
