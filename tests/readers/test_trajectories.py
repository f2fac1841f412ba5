"""SWE-agent, mini-swe-agent, OpenHands and ATIF."""

import pytest

from tests.support.transcripts import (
    STEPS,
    at,
    atif,
    calls,
    events_of,
    mini_swe_agent,
    openhands,
    openhands_sdk,
    outline,
    read,
    responses,
    save,
    swe_agent,
)


@pytest.mark.parametrize(
    ("write", "status", "outcome"),
    [
        (swe_agent, "submitted", "completed"),
        (swe_agent, "submitted (exit_cost)", "budget_exhausted"),
        (swe_agent, "exit_context", "budget_exhausted"),
        (swe_agent, "exit_forfeit", "abandoned"),
        (swe_agent, "exit_command_timeout", "error"),
        (mini_swe_agent, "LimitsExceeded", "budget_exhausted"),
        (mini_swe_agent, "TimeExceeded", "budget_exhausted"),
        (mini_swe_agent, "RepeatedFormatError", "error"),
    ],
)
def test_exit_statuses(tmp_path, write, status, outcome):
    assert events_of(tmp_path, [{**write(STEPS)[0], "info": {"exit_status": status}}])[-1].outcome == outcome


def test_swe_agent_totals_are_spread_without_loss(tmp_path):
    info = {"model_stats": {"tokens_sent": 101, "tokens_received": 7, "instance_cost": 0.5}}
    turns = responses(events_of(tmp_path, [{**swe_agent(STEPS)[0], "info": info}]))
    assert [(t.input_tokens, t.output_tokens, t.cost_usd) for t in turns] == [(50, 3, 0.25), (51, 4, 0.25)]


def test_swe_agent_attempts_and_files_with_only_a_history(tmp_path):
    attempts = swe_agent(STEPS) + swe_agent(STEPS[:1])
    events = events_of(tmp_path, [{**attempts[0], "attempts": attempts}])
    assert (len({event.session_id for event in events}), len(calls(events))) == (2, 3)
    history = [
        {"role": "assistant", "content": "", "action": "demo", "agent": "main", "is_demo": True},
        {"role": "assistant", "content": "", "action": "ls -a", "agent": "main"},
        {"role": "user", "content": "a.py", "agent": "main"},
    ]
    assert [(c.tool, c.result) for c in calls(events_of(tmp_path, [{"history": history}]))] == [("ls", "a.py")]


def test_mini_swe_agent_2_with_the_responses_api(tmp_path):
    item = {"type": "function_call", "call_id": "c", "name": "bash", "arguments": '{"command": "make"}'}
    actions = [{"command": "make", "tool_call_id": "c"}]
    messages = [
        {"role": "user", "content": "Build it"},
        {"role": "user", "content": "No tool call found.", "extra": {"interrupt_type": "FormatError", "cost": 0.1}},
        {"object": "response", "output": [item], "usage": {"input_tokens": 9}, "extra": {"actions": actions}},
        {"type": "function_call_output", "call_id": "c", "output": "…", "extra": {"raw_output": "no", "returncode": 2}},
        {"role": "exit", "content": "", "extra": {"exit_status": "LimitsExceeded"}},
    ]
    events = events_of(tmp_path, [{"trajectory_format": "mini-swe-agent-1.1", "messages": messages}])
    assert outline(events) == "start user assistant assistant bash end:budget_exhausted"
    assert [(call.result, call.status) for call in calls(events)] == [("no", "error")]


def test_openhands_folder_of_events_is_one_session_in_numeric_order(tmp_path):
    steps = [(f"step {n}", f"output {n}") for n in range(7)]
    for event in openhands(steps):
        save(tmp_path / "talk" / "events" / f"{event['id']}.json", [event])
    save(tmp_path / "talk" / "event_cache" / "0-25.json", [openhands(steps)])
    events, _ = read(tmp_path)
    assert [call.result for call in calls(events)] == [output for _, output in steps]
    assert events[0].session_id.startswith("talk-")


def test_openhands_sdk_folder_takes_usage_and_ending_from_the_state(tmp_path):
    for n, event in enumerate(openhands_sdk(STEPS)):
        save(tmp_path / "events" / f"event-{n:05}-{event['id']}.json", [event])
    metrics = {"token_usages": [{"response_id": "r1", "prompt_tokens": 70}], "costs": [{"cost": 0.2}]}
    state = {"agent": {}, "execution_status": "finished", "stats": {"usage_to_metrics": {"agent": metrics}}}
    save(tmp_path / "base_state.json", [state])
    events, _ = read(tmp_path)
    assert outline(events) == "start user assistant bash assistant bash assistant end:completed"
    assert (responses(events)[1].input_tokens, responses(events)[1].cost_usd) == (70, 0.2)


@pytest.mark.parametrize(
    ("write", "ending"),
    [
        (
            openhands,
            {
                "observation": "agent_state_changed",
                "content": "",
                "extras": {"agent_state": "error", "reason": "RuntimeError: Agent reached maximum iteration."},
            },
        ),
        (openhands_sdk, {"kind": "ConversationErrorEvent", "code": "MaxIterationsReached", "detail": "500"}),
    ],
)
def test_openhands_limits(tmp_path, write, ending):
    last = {"id": 99, "timestamp": at(99), "source": "environment", **ending}
    assert events_of(tmp_path, [*write(STEPS), last])[-1].outcome == "budget_exhausted"


def test_openhands_parallel_calls_share_a_turn_and_its_usage(tmp_path):
    metadata = {"function_name": "sh", "model_response": {"id": "r", "usage": {"prompt_tokens": 50}}}
    events = events_of(tmp_path, [{**event, "tool_call_metadata": metadata} for event in openhands(STEPS)[:-1]])
    assert outline(events) == "start user assistant sh sh"
    assert responses(events)[0].input_tokens == 50


def test_openhands_evaluation_output_with_pairs_and_a_stand_in_user(tmp_path):
    nudge = {
        "source": "user",
        "action": "message",
        "args": {"content": "Please continue on whatever approach you think is suitable."},
    }
    task, *rest = openhands(STEPS)
    record = {"instance_id": "lib-1", "history": [[task], rest[:2], [nudge], rest[2:4]], "error": "Agent got stuck"}
    assert outline(events_of(tmp_path, [record])) == "start user assistant run assistant run end:error"


def test_atif_sub_agents_copied_context_and_a_shared_result(tmp_path):
    [document] = atif(STEPS)
    document["subagent_trajectories"] = [{**atif(STEPS[:1])[0], "trajectory_id": "helper"}]
    first, second = document["steps"][1:3]
    first["observation"]["results"][0]["subagent_trajectory_ref"] = [{"trajectory_id": "helper"}]
    second["tool_calls"].insert(0, {"tool_call_id": "early", "function_name": "cd", "arguments": {}})
    del second["observation"]["results"][0]["source_call_id"]
    document["steps"][0]["is_copied_context"] = True
    assert [(call.agent, call.tool, call.result) for call in calls(events_of(tmp_path, [document]))] == [
        ("helper", "bash", STEPS[0][1]),
        (None, "bash", STEPS[0][1]),
        (None, "cd", None),
        (None, "bash", STEPS[1][1]),
    ]


def test_atif_takes_a_timeout_from_the_trial(tmp_path):
    save(tmp_path / "result.json", [{"exception_info": {"exception_type": "AgentTimeoutError"}}])
    assert events_of(tmp_path / "agent", atif(STEPS), "trajectory.json")[-1].outcome == "budget_exhausted"
