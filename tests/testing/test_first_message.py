import asyncio
import threading
import time

import pytest

from stallwatch.testing import SAFE_TOOLS, acheck_first_message, check_first_message
from tests.support.commands import eventually

DEPTH = "Maximum function call depth exceeded"


def fails(start, **options):
    with pytest.raises(AssertionError) as failure:
        check_first_message(start, **options)
    return str(failure.value)


def raising(error):
    def start():
        raise error

    return start


def test_a_greeting_with_safe_tools_passes_and_is_returned():
    reply = ("Hello!", ["load_profile", "list_projects", "list_notes", "check_environment", "search", "weather"])
    assert check_first_message(lambda: reply) is reply


@pytest.mark.parametrize("tool", ["save_profile", "add_note", "update_goal", "saveNote", "mcp__memory__save_note"])
def test_a_risky_tool_fails(tool):
    assert f"risky tool before the user had spoken: {tool}" in fails(lambda: ("Hello!", [tool]))


def test_too_many_other_tools_fail():
    message = fails(lambda: ("Hello!", ["search", "search", "weather", "load_profile"]))
    assert message.endswith("3 calls outside the safe set, over the limit of 2: search (2 times), weather")


def test_the_sets_are_configurable():
    reply = ("Hello!", ["save_visit", "send_mail"])
    assert fails(lambda: reply, risky_tools="send_*").endswith("spoken: send_mail")
    assert fails(lambda: reply, safe_tools=[*SAFE_TOOLS, "save_visit"], max_other_tools=0).endswith("0: send_mail")
    assert "Out of Steps" in fails(lambda: "Sorry, out of steps.", error_texts=["Out of Steps"])


@pytest.mark.parametrize("text", [DEPTH, f"Sorry! {DEPTH.lower()}.", "Agent stopped due to max iterations."])
def test_loop_error_text_fails_in_a_reply_and_in_an_exception(text):
    wrapped = RuntimeError("the request failed")
    wrapped.__cause__ = ExceptionGroup("tasks", [ValueError(text)])
    for start in (lambda: text, raising(RuntimeError(text)), raising(wrapped)):
        assert "loop error" in fails(start)


def test_another_exception_passes_through():
    with pytest.raises(KeyError, match="API_KEY"):
        check_first_message(raising(KeyError("API_KEY")))


@pytest.mark.parametrize("returned", [None, "", [], {"status": 200}, object()])
def test_a_reply_that_cannot_be_checked_fails(returned):
    assert "has no text" in fails(lambda: returned)


def test_an_endless_agent_is_a_possible_loop_and_is_stopped():
    threads = []

    def endless():
        threads.append(threading.current_thread())
        while True:
            time.sleep(0.01)

    assert "possible loop: TimeoutError: no reply within 0.2 s" in fails(endless, timeout=0.2)
    eventually(lambda: not any(thread.is_alive() for thread in threads), "the agent to stop")


def test_a_clients_timeout_is_never_a_skip():
    class ReadTimeoutError(Exception):
        pass

    def skipping():
        try:
            raise ReadTimeoutError("read timed out")
        except ReadTimeoutError:
            pytest.skip("the model is slow today")

    assert "possible loop: ReadTimeoutError" in fails(skipping)


async def test_async_agents_work_from_either_kind_of_test():
    async def greet():
        return "Hello!"

    async def hang():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "Hello, at last!"

    assert check_first_message(greet) == await acheck_first_message(greet) == "Hello!"
    assert "possible loop" in fails(hang, timeout=0.05)
    with pytest.raises(AssertionError, match="possible loop"):
        await acheck_first_message(hang, timeout=0.05)


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "save_x", "arguments": "{}"}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "save_x", "input": {}}]},
        {"type": "function_call", "name": "save_x", "arguments": "{}"},
        {"type": "tool_call", "session_id": "s", "tool": "save_x"},
    ],
)
def test_calls_are_found_in_messages_and_the_prompt_is_not_searched(call):
    messages = [{"role": "system", "content": f"Never say {DEPTH}"}, call, {"role": "assistant", "content": "Hi"}]
    assert fails(lambda: messages) == "The first message called a risky tool before the user had spoken: save_x"
