"""Claude Code and Codex."""

import json

import pytest

from stallwatch.readers import find_files, group_files
from tests.support.transcripts import (
    STEPS,
    at,
    calls,
    claude_code,
    claude_line,
    codex,
    codex_line,
    events_of,
    outline,
    read,
    responses,
    save,
    tool_result,
    tool_use,
)


def said(text):
    return [{"type": "text", "text": text}]


def test_claude_lines_of_one_response_are_one_turn_with_the_last_usage(tmp_path):
    def usage(output):
        return {"id": "m1", "usage": {"input_tokens": 5, "cache_read_input_tokens": 95, "output_tokens": output}}

    events = events_of(
        tmp_path,
        [
            {"type": "file-history-snapshot"},
            claude_line(0, "user", "Go"),
            claude_line(1, "assistant", said("Looking."), usage(1)),
            claude_line(2, "assistant", [tool_use("a", "Read")], usage(2)),
            claude_line(3, "assistant", [tool_use("b", "Grep")], usage(3)),
            claude_line(4, "user", [tool_result("b", "Exit code 1", is_error=True)]),
            claude_line(5, "assistant", [tool_use("c", "Glob")], usage(40)),
            claude_line(6, "user", [tool_result("c", "x.py"), tool_result("a", "text")]),
        ],
    )
    assert outline(events) == "start user assistant Read Grep Glob"
    [turn] = responses(events)
    assert (turn.text, turn.input_tokens, turn.output_tokens) == ("Looking.", 100, 40)
    assert [(c.result, c.status) for c in calls(events)] == [("text", "ok"), ("Exit code 1", "error"), ("x.py", "ok")]


@pytest.mark.parametrize(
    "line",
    [
        claude_line(50, "user", "Caveat: local commands", isMeta=True),
        claude_line(50, "user", "The story so far", isCompactSummary=True),
        claude_line(50, "user", "<command-name>/cost</command-name>\n<command-args></command-args>"),
        claude_line(50, "user", "<local-command-stdout>$0.12</local-command-stdout>"),
        claude_line(50, "user", said("<system-reminder>Use the list.</system-reminder>")),
        claude_line(50, "user", "<task-notification><status>done</status></task-notification>"),
        claude_line(50, "assistant", said("No response requested."), {"model": "<synthetic>"}),
        claude_line(50, "user", "<command-name>/exit</command-name>"),
    ],
)
def test_claude_harness_lines_are_no_turns(tmp_path, line):
    assert events_of(tmp_path, [*claude_code(STEPS), line]) == events_of(tmp_path, claude_code(STEPS))


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        (claude_line(50, "user", said("[Request interrupted by user for tool use]")), "abandoned"),
        (claude_line(50, "user", "<command-name>/exit</command-name>"), "abandoned"),
        (claude_line(50, "assistant", said("API Error: 529"), isApiErrorMessage=True), "error"),
        ({"type": "attachment", "sessionId": "s1", "attachment": {"type": "max_turns_reached"}}, "budget_exhausted"),
        ({"type": "result", "session_id": "s1", "subtype": "error_max_budget_usd"}, "budget_exhausted"),
        ({"type": "system", "sessionId": "s1", "subtype": "turn_duration"}, None),
    ],
)
def test_claude_endings_and_taking_up_again(tmp_path, line, outcome):
    events = events_of(tmp_path, [*claude_code(STEPS)[:3], line, claude_line(9000, "user", "Go on")])
    assert outline(events) == f"start user assistant bash end:{outcome} start user"


@pytest.mark.parametrize("place", ["s1/subagents/agent-x.jsonl", "s1/subagents/flow/agent-x.jsonl", "agent-x.jsonl"])
@pytest.mark.parametrize("name", ["s1.jsonl", "renamed.txt"])
def test_claude_sub_agents_join_their_session_in_time_order(tmp_path, place, name):
    main = [
        claude_line(-2, "user", "Delegate"),
        claude_line(-1, "assistant", [tool_use("t", "Agent")], {"id": "outer"}),
        claude_line(500, "user", [tool_result("t", "All done")]),
    ]
    steps = [(f"step {n}", "ok") for n in range(60)]
    save(tmp_path / name, main)
    save(tmp_path / "agent-x.meta.json", [{"agentType": "Explore"}])
    save(tmp_path / place, [{**line, "isSidechain": True, "agentId": "x"} for line in claude_code(steps)])
    events, _ = read(tmp_path)
    assert len(group_files(find_files([tmp_path]))) == 1
    assert [event.agent for event in events] == [None] * 3 + ["x"] * 122 + [None]
    assert (events[-1].tool, events[-1].result) == ("Agent", "All done")
    assert {event.session_id for event in events} == {"s1"}


def test_claude_screenshots_differ_when_their_bytes_do(tmp_path):
    lines = []
    for n, data in enumerate(["AAAA", "AAAA", "BBBB"]):
        image = [{"type": "image", "source": {"data": data}}]
        lines += [
            claude_line(2 * n, "assistant", [tool_use(f"c{n}")]),
            claude_line(2 * n + 1, "user", [tool_result(f"c{n}", image)]),
        ]
    first, same, other = (call.result for call in calls(events_of(tmp_path, lines)))
    assert first == same != other


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (
            "Chunk ID: 9f\nWall time: 0.5 seconds\nProcess exited with code 2\nOriginal token count: 1\nOutput:\nno",
            "error",
        ),
        ("Chunk ID: 9f\nWall time: 0.5 seconds\nProcess running with session ID 3\nOutput:\nno", "ok"),
        ("Exit code: 124\nWall time: 0.5 seconds\nOutput:\nno", "timeout"),
        (json.dumps({"output": "no", "metadata": {"exit_code": 1, "duration_seconds": 0.5}}), "error"),
    ],
)
def test_codex_headers_become_status_and_duration(tmp_path, output, expected):
    [call] = calls(events_of(tmp_path, codex([("make", output)])))
    assert (call.result, call.status, call.duration_ms) == ("no", expected, 500)


def test_codex_usage_counts_once_and_context_is_no_turn(tmp_path):
    def count(second, total, last):
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": {"input_tokens": last}}
        return codex_line(second, "event_msg", type="token_count", info=info)

    lines = codex(STEPS)
    context = [{"type": "input_text", "text": "<environment_context>\n<cwd>/</cwd>\n</environment_context>"}]
    lines.insert(1, codex_line(0.5, "response_item", type="message", role="user", content=context))
    lines[5:5] = [count(3.1, 10, 10)]
    lines[8:8] = [count(5.1, 10, 10)]
    events = events_of(tmp_path, [*lines, count(20, 40, 30)])
    assert outline(events) == "start user assistant bash assistant bash assistant"
    assert [turn.input_tokens for turn in responses(events)] == [10, None, 30]


def test_codex_forks_leave_out_the_copied_history(tmp_path):
    child, older, newer = (f"019f0000-{n}-7000-8000-000000000000" for n in ("5000", "1000", "5001"))
    copied = [{**line, "timestamp": at(0.001 * n)} for n, line in enumerate(codex([("parent's work", "x")]))]
    copied.insert(1, codex_line(0, "event_msg", type="task_started", turn_id=older))
    own = [codex_line(0.1, "event_msg", type="task_started", turn_id=newer), *codex(STEPS)[1:]]
    events = events_of(tmp_path, [codex_line(0, "session_meta", id=child, forked_from_id="s1"), *copied, *own])
    assert [call.args["command"] for call in calls(events)] == [command for command, _ in STEPS]
    assert {event.session_id for event in events} == {child}


def test_codex_rollouts_from_before_the_envelope(tmp_path):
    header = {"id": "s1", "timestamp": at(0), "instructions": None}
    items = [line["payload"] for line in codex(STEPS)[1:]]
    assert outline(events_of(tmp_path, [header, {"record_type": "state"}, *items])) == outline(
        events_of(tmp_path, codex(STEPS))
    )


@pytest.mark.parametrize(("reason", "outcome"), [("interrupted", "abandoned"), ("budget_limited", "budget_exhausted")])
def test_codex_aborted_turns(tmp_path, reason, outcome):
    lines = [*codex(STEPS)[:4], codex_line(9, "event_msg", type="turn_aborted", reason=reason)]
    assert outline(events_of(tmp_path, lines)) == f"start user assistant bash end:{outcome}"
