import json

import pytest

from stallwatch import load_config
from stallwatch.testing import assert_no_loop
from tests.support.script import Script


def searching(queries):
    script = Script()
    for query in queries:
        script.step("search", {"q": query}, f"results about {query}")
    return script.end()


def test_a_healthy_transcript_passes_and_a_loop_is_named(tmp_path):
    assert_no_loop(searching(["tides", "moon phases", "harbour depth", "ferry times", "weather"]).events)
    looping = searching(["tides"] * 5)
    file = tmp_path / "run.jsonl"
    file.write_bytes(looping.jsonl())
    mappings = [json.loads(line) for line in looping.jsonl().splitlines()]
    for transcript in (looping.events, iter(mappings), file, str(tmp_path)):
        with pytest.raises(AssertionError, match=r"Loop in session s1 at event 8: .*search"):
            assert_no_loop(transcript)
    assert_no_loop(file, config=load_config(overrides={"detection.repeats": 10}))


def test_chat_messages_are_read():
    messages = [{"role": "user", "content": "When is high tide?"}]
    for index in range(5):
        call = {"id": f"c{index}", "type": "function", "function": {"name": "search", "arguments": '{"q": "tides"}'}}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{index}", "content": "no results"})
    assert_no_loop(messages[:3])
    with pytest.raises(AssertionError, match="Loop in session"):
        assert_no_loop(messages)


def test_a_frameworks_limit_fails():
    with pytest.raises(AssertionError, match="Maximum function call depth exceeded"):
        assert_no_loop(Script().say("Maximum function call depth exceeded").events)


def test_what_cannot_be_checked_does_not_pass(tmp_path):
    damaged = tmp_path / "damaged.jsonl"
    damaged.write_bytes(searching(["tides"]).jsonl() + b'{"type": "turn"}\n')
    (tmp_path / "empty").mkdir()
    for transcript in ([], [{"colour": "red"}], tmp_path / "missing.jsonl", tmp_path / "empty", damaged):
        with pytest.raises(AssertionError, match="Cannot check"):
            assert_no_loop(transcript)
