from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import (
    AllOf,
    AnyOf,
    ArtifactProduced,
    ConfigError,
    Done,
    Guard,
    StateReached,
    UserConfirmed,
    WithinTolerance,
)
from stallwatch.errors import InputError, NewerDataError

BALANCED = WithinTolerance("difference", 0, 0.01)


@pytest.mark.parametrize(
    ("criterion", "state", "holds"),
    [
        (StateReached("order.lines.1.status", "paid"), {"order": {"lines": [{}, {"status": "paid"}]}}, True),
        (StateReached("a.b", (1, 2)), {"a.b": [1, 2]}, True),
        (StateReached("saved"), {"saved": 1}, False),
        (StateReached("error", None), {}, False),
        (WithinTolerance("total", 100, 0.01), {"total": 100.01}, True),
        (WithinTolerance("total", 100, 0.01), {"total": Decimal("99.99")}, True),
        (WithinTolerance("total", 100, 0.01), {"total": 100.0101}, False),
        (BALANCED, {"difference": float("nan")}, False),
        (BALANCED, {"difference": False}, False),
        (BALANCED, None, False),
        (AllOf([BALANCED, StateReached("saved")]), {"difference": 0, "saved": False}, False),
        (AnyOf([BALANCED, StateReached("saved")]), {"difference": 0, "saved": False}, True),
        (AnyOf([BALANCED, StateReached("saved")]), {"difference": 1}, False),
    ],
)
def test_a_claim_is_checked_against_the_verifier(criterion, state, holds):
    with Guard(done=Done(criterion), verifier=lambda: state) as guard:
        assert guard.claim_done("All done.").action == ("stop" if holds else "nudge")
    assert guard.outcome == ("completed" if holds else "abandoned")


def test_once_it_holds_the_agent_is_told_to_stop():
    ledger = {"difference": 5.0}
    with Guard(done=Done(BALANCED), verifier=lambda: ledger) as guard:
        assert guard.tool_call("adjust", {"row": 1}, "booked").action == "continue"
        ledger["difference"] = 0.004
        verdict = guard.tool_call("adjust", {"row": 2}, "reversed")
        assert guard.before_call("adjust", {"row": 3}).action == "stop"
    assert (verdict.action, verdict.reason, guard.outcome) == ("stop", "done", "completed")


def test_the_harnesss_state_serves_where_there_is_no_verifier():
    guard = Guard(done=Done(StateReached("stage", "booked")))
    assert guard.turn("It is booked.", state={"stage": "asking"}).action == "continue"
    assert guard.turn("Done now.", state={"stage": "booked"}).reason == "done"


def test_attempts_run_out():
    with Guard(done=Done(BALANCED, 3, attempt_tool="adjust"), verifier=lambda: {"difference": 2}) as guard:
        first = guard.claim_done()
        assert guard.tool_call("read", {}, "a ledger").action == "continue"
        verdicts = [guard.tool_call("adjust", {"row": row}, f"row {row} booked") for row in (1, 2)]
    assert first.message.endswith("`difference` is 2, not within 0.01 of 0. Attempts left: 2.")
    assert [(verdict.action, verdict.reason) for verdict in verdicts] == [("nudge", "not_done"), ("stop", "attempts")]
    assert (guard.outcome, guard.alerts[0].severity) == ("budget_exhausted", "P2")


def test_ending_as_completed_is_a_claim_too():
    guard = Guard(done=Done(BALANCED), verifier=dict)
    guard.end("completed")
    assert guard.outcome == "abandoned"


def test_an_artifact_must_be_new_and_large_enough(tmp_path):
    report = tmp_path / "report.csv"
    report.write_text("from last week")
    guard = Guard(done=Done(ArtifactProduced(report, min_bytes=3), max_attempts=9))
    assert "unchanged" in guard.claim_done().message
    report.unlink()
    assert "no file" in guard.claim_done().message
    report.write_text("a")
    assert "fewer than 3" in guard.claim_done().message
    report.write_text("a,b")
    assert guard.claim_done().reason == "done"


def test_waiting_for_the_user_costs_no_attempt():
    guard = Guard(done=Done(UserConfirmed("the refund"), max_attempts=1))
    assert [guard.claim_done().action for _ in range(2)] == ["ask_for_help"] * 2
    guard.confirm("the refund")
    assert guard.claim_done().reason == "done"


def test_a_verifier_that_fails_proves_nothing(caplog):
    guard = Guard(done=Done(BALANCED), verifier=lambda: 1 / 0)
    assert guard.tool_call("read", {}, "a ledger").action == "continue"
    assert "ZeroDivisionError" in guard.claim_done().message
    assert len(caplog.records) == 1


def test_the_prompt():
    done = Done(AllOf([BALANCED, AnyOf([UserConfirmed(), ArtifactProduced("out.csv")])]), max_attempts=3)
    assert done.prompt().splitlines()[:5] == [
        "The task is done when all of these hold:",
        "- `difference` is within 0.01 of 0",
        "- at least one of these holds:",
        "  - the user has confirmed the result",
        "  - the file `out.csv` is written",
    ]
    assert "at most 3 attempts" in done.prompt()


simple = st.one_of(
    st.builds(StateReached, st.text(), st.none() | st.booleans() | st.text()),
    st.builds(WithinTolerance, st.text(), st.floats(-1e9, 1e9), st.floats(0, 1)),
    st.builds(ArtifactProduced, st.text(), st.integers(0, 99)),
    st.builds(UserConfirmed, st.text()),
)


@given(
    st.recursive(
        simple,
        lambda inner: st.lists(inner, min_size=1).flatmap(lambda some: st.sampled_from([AllOf(some), AnyOf(some)])),
        max_leaves=5,
    )
)
def test_json_round_trip(criterion):
    assert Done.from_json(Done(criterion, 2).to_json()) == Done(criterion, 2)


@pytest.mark.parametrize(
    ("text", "error", "problem"),
    [
        ('{"version": 2}', NewerDataError, "version 2"),
        ('{"when": {"type": "vibes"}}', InputError, "vibes"),
        ('{"when": {"type": "all_of", "criteria": []}}', InputError, "one or more"),
        ('{"when": {"type": "user_confirmed"}, "max_atempts": 1}', InputError, "max_atempts"),
        ("{", InputError, "not JSON"),
    ],
)
def test_bad_json_is_refused(text, error, problem):
    with pytest.raises(error, match=problem):
        Done.from_json(text)


@pytest.mark.parametrize(
    "build", [lambda: Done([BALANCED]), lambda: Done(BALANCED, 0), lambda: WithinTolerance("x", 0, -1)]
)
def test_criteria_that_make_no_sense_are_refused(build):
    with pytest.raises(ConfigError):
        build()
