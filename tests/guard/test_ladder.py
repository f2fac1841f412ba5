import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import AgentPausedError, Budget, ConfigError, Guard, Verdict, load_config
from stallwatch.detect import Detector, SessionTracker
from stallwatch.events import decode_event


def repeat(guard, times, tool="adjust"):
    return [guard.tool_call(tool, {"row": 7}, result="no change") for _ in range(times)]


def step(guard, tool="adjust", result="no change"):
    """What a careful harness does for one response with one call."""
    guard.turn("")
    verdict = guard.before_call(tool, {"row": 7})
    return guard.tool_call(tool, {"row": 7}, result) if verdict.action == "continue" else verdict


def actions(verdicts):
    return [verdict.action for verdict in verdicts]


def test_four_identical_calls():
    guard = Guard()
    verdicts = repeat(guard, 4)
    assert actions(verdicts) == ["continue", "continue", "nudge", "pause"]
    assert verdicts[0].message == ""
    assert verdicts[2].message.startswith("[stallwatch] You have called `adjust` 3 times")
    assert "another approach" in verdicts[2].message
    assert [(alert.severity, alert.action) for alert in guard.alerts] == [("P1", "pause")]


def test_a_futile_retry_is_blocked_and_insisting_is_paused():
    guard = Guard()
    assert actions(step(guard) for _ in range(6)) == ["continue", "continue", "nudge", "block", "pause", "pause"]
    assert len(guard.alerts) == 1


def test_a_nudge_does_not_judge_results_that_it_was_not_given():
    guard, messages = Guard(), []
    for _ in range(10):
        guard.turn("I can see the tick at the top right of the screen, so I will now tap it to save the new event.")
        messages.append(guard.tool_call("tap", {"x": 1008, "y": 215}).message)
    assert "times and given the same reason each time." in messages[-1]


def test_a_cycle_is_named():
    guard = Guard()
    verdicts = [step(guard, tool, f"{tool} says nope") for _ in range(3) for tool in ("plan", "check")]
    nudge = next(verdict for verdict in verdicts if verdict.action == "nudge")
    assert "`plan` -> `check`" in nudge.message


@pytest.mark.parametrize("steps", [3, 4, 5])
def test_a_change_of_course_is_back_to_continue(steps):
    guard = Guard()
    for _ in range(steps):
        step(guard)
    assert step(guard, "read", "the fee was booked twice").action == "continue"
    assert guard.before_turn().action == "continue"


def test_an_enforced_pause_needs_a_person():
    guard = Guard()
    with pytest.raises(AgentPausedError):
        guard.enforce(repeat(guard, 4)[-1])
    assert guard.before_call("read", {}).action == "pause"
    assert guard.turn("Try the archive.", role="user").action == "continue"
    assert guard.before_call("read", {}).action == "continue"


def test_a_resume_carries_its_note_once_and_drops_the_old_evidence():
    guard = Guard()
    repeat(guard, 4)
    guard.resume("Skip row 7.\nIt is a known fault.")
    verdicts = repeat(guard, 3)
    assert verdicts[0].message == "[stallwatch] Resumed by the operator: Skip row 7.\n[stallwatch] It is a known fault."
    assert actions(verdicts) == ["continue", "continue", "nudge"]
    assert verdicts[1].message == ""


def test_our_own_warning_is_no_news():
    guard = Guard()
    nudge = repeat(guard, 3)[-1]
    assert guard.tool_call("adjust", {"row": 7}, nudge.embed("no change")).action == "pause"


def test_embedding():
    guard = Guard()
    fine, _, nudge = repeat(guard, 3)
    result = {"b": 1, "a": b"x"}
    assert fine.embed(result) is result
    assert nudge.embed(result) == '{"a":"x","b":1}\n\n' + nudge.message


def test_a_loop_of_words_is_paused():
    guard = Guard()
    verdicts = actions(guard.turn("I will now update the ledger file.") for _ in range(6))
    assert verdicts.index("nudge") < verdicts.index("pause")


def test_tool_names_alone_are_nudged_and_never_paused():
    guard = Guard()
    assert set(actions(guard.tool_call("search") for _ in range(12))) == {"continue", "nudge"}


@pytest.mark.parametrize(("seconds_between", "is_paused"), [(5, False), (200, True)])
def test_polling_is_judged_by_the_clock(seconds_between, is_paused):
    now = [1000.0]
    guard, verdicts = Guard(clock=lambda: now[0]), []
    for _ in range(12):
        now[0] += seconds_between
        verdicts.append(guard.tool_call("job_status", {"id": 4}, "status: running"))
    assert ("pause" in actions(verdicts)) == is_paused


@pytest.mark.parametrize(
    ("policy", "expected", "recorded"),
    [
        ({"mode": "observe"}, ["continue", "continue", "continue"], "notify"),
        ({"stuck_in_loop": "notify"}, ["nudge", "nudge", "nudge"], "notify"),
        ({"stuck_in_loop": "stop"}, ["nudge", "block", "stop"], "stop"),
    ],
)
def test_the_task_types_policy_applies_in_process(policy, expected, recorded):
    guard = Guard("reconcile", config=load_config(overrides={"policy.task_types.reconcile": policy}))
    assert actions(step(guard) for _ in range(5))[2:] == expected
    assert [alert.action for alert in guard.alerts] == [recorded]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ValueError("bad row"), "error"),
        (KeyboardInterrupt(), "abandoned"),
        (SystemExit(0), "completed"),
        (RuntimeError("Maximum function call depth exceeded"), "budget_exhausted"),
        (ExceptionGroup("tasks", [RuntimeError("Max turns (3) exceeded")]), "budget_exhausted"),
    ],
)
def test_the_outcome_follows_how_the_block_was_left(error, outcome):
    with pytest.raises(type(error)), Guard() as guard:
        raise error
    assert guard.outcome == outcome


def test_only_the_first_end_counts():
    with Guard() as guard:
        guard.end("escalated")
        assert guard.turn("More.").action == "stop"
    assert (guard.outcome, guard.usage.turns) == ("escalated", 0)


def test_a_halt_survives_pickling():
    guard = Guard()
    with pytest.raises(AgentPausedError) as pause:
        guard.enforce(repeat(guard, 4)[-1])
    assert pickle.loads(pickle.dumps(pause.value)).verdict == pause.value.verdict


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"budget": Budget(turns=-1)}, "turns"),
        ({"budget": Budget(cost_usd=float("nan"))}, "cost_usd"),
        ({"budget": {"turns": 3}}, "Budget"),
        ({"task_type": ""}, "task_type"),
        ({"privacy": "none"}, "privacy"),
        ({"url": "ftp://127.0.0.1"}, "URL"),
        ({"kafka": "127.0.0.1:port"}, "kafka"),
        ({"url": "http://127.0.0.1", "kafka": "127.0.0.1:9092"}, "not both"),
        ({"url": "http://127.0.0.1", "token": "a\nb"}, "token"),
        ({"verifier": dict}, "done"),
        ({"pause_timeout": None}, "pause_timeout"),
    ],
)
def test_a_wrong_setting_is_refused_at_the_start(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        Guard(**settings)


def test_the_fleet_raises_the_same_alerts_from_what_is_reported(fleet_stub):
    @given(st.lists(st.tuples(st.sampled_from(["adjust", "read"]), st.sampled_from(["no change", "Error: locked"]))))
    def check(calls):
        fleet_stub.bodies.clear()
        with Guard(url=fleet_stub.url, budget=Budget(turns=9)) as guard:
            for tool, result in calls * 3:
                step(guard, tool, result)
        lines = b"".join(fleet_stub.bodies).splitlines()
        tracker = SessionTracker(Detector())
        assert [alert for line in lines for alert in tracker.observe(decode_event(line), 0)] == guard.alerts

    check()


ROWS = {"rows": [{"id": 1, "note": "off\nby 0.01"}, {"id": 2}], "total": 2}
EMBEDDINGS = {
    "embed": lambda result, verdict: verdict.embed(result),
    "last field": lambda result, verdict: {**result, "warning": verdict.message} if verdict.message else result,
    "first field": lambda result, verdict: {"alert": verdict.message, **result} if verdict.message else result,
    "inside a field": lambda result, verdict: {"output": verdict.embed("failed"), **result},
    "content block": lambda result, verdict: [
        {"type": "text", "text": text} for text in (json.dumps(result), verdict.message) if text
    ],
}


@pytest.mark.parametrize("written", [lambda value: value, json.dumps], ids=["value", "json"])
@pytest.mark.parametrize("way", EMBEDDINGS)
def test_our_warning_is_no_news_wherever_it_is_put(way, written):
    guard, verdict, seen = Guard(), Verdict("continue"), []
    for _ in range(5):
        result = verdict.embed(written(ROWS)) if way == "embed" else written(EMBEDDINGS[way](ROWS, verdict))
        verdict = guard.tool_call("check", {"row": 7}, result)
        seen.append(verdict.action)
    assert seen == ["continue", "continue", "nudge", "pause", "pause"]


def test_a_warning_in_a_field_does_not_hide_the_news_after_it():
    guard = Guard()
    for page in ("alpha", "bravo", "charlie", "delta", "echo"):
        result = {"alert": "[stallwatch] Half of the budget is spent.", "text": f"The next chapter is {page}."}
        assert guard.tool_call("next_page", {}, result).action == "continue"


def test_an_unknown_keyword_is_logged_and_the_step_still_counts(caplog):
    guard = Guard()
    seen = [guard.tool_call("check", {}, "same", attempt_number=n).action for n in range(4)]
    assert seen == ["continue", "continue", "nudge", "pause"]
    assert caplog.text.count("no argument `attempt_number`") == 1


def test_a_caller_who_runs_a_blocked_call_anyway_is_paused():
    with Guard("reconcile") as guard:
        for _ in range(4):
            guard.turn("Adjusting row 7")
            guard.before_call("adjust", {"row": 7})
            verdict = guard.tool_call("adjust", {"row": 7}, "off")
    assert verdict.action == "pause"
