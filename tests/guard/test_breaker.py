import pytest

from stallwatch import CircuitBreaker, ConfigError


def actions(breaker, states):
    return [breaker.record(state).action for state in states]


def test_it_trips_on_turns_without_a_significant_change():
    breaker = CircuitBreaker()
    wordings = ["Waiting for the order number", "waiting for the order number.", "Waiting for an order number"]
    assert actions(breaker, [*wordings, wordings[0]]) == ["continue"] * 3 + ["nudge"]
    assert (breaker.state, breaker.reason) == ("open", "The state has not changed for 3 turns.")


def test_it_trips_on_coming_back_to_a_state():
    breaker = CircuitBreaker(reentries=2)
    assert actions(breaker, ["ask", "confirm", "ask", "confirm", "ask"]) == ["continue"] * 4 + ["nudge"]
    assert "come back 2 times to ask" in breaker.reason


@pytest.mark.parametrize(("per_turn", "state"), [(0.001, "open"), (0.01, "closed")])
def test_it_trips_on_slow_progress(per_turn, state):
    breaker = CircuitBreaker()
    for turn in range(10):
        breaker.record(progress=turn * per_turn)
    assert breaker.state == state


@pytest.mark.parametrize(
    "states",
    [
        [{f"slot{slot}": slot < turn for slot in range(40)} for turn in range(20)],
        [f"Asking the customer question number {turn}" for turn in range(20)],
        [{"row": 1000 + turn} for turn in range(20)],
        [{"remaining": 100 * 0.95**turn} for turn in range(20)],
    ],
)
def test_small_real_changes_keep_it_closed(states):
    assert set(actions(CircuitBreaker(), states)) == {"continue"}


def test_progress_excuses_an_unchanged_state():
    breaker = CircuitBreaker()
    assert {breaker.record("collecting", progress=turn / 20).action for turn in range(20)} == {"continue"}


@pytest.mark.parametrize(("trial", "after"), [("offer a refund", "closed"), ("ask", "open")])
def test_one_trial_after_the_cool_down_decides(trial, after):
    now = [0.0]
    breaker = CircuitBreaker(stalled_turns=1, degraded_mode="tell_user", clock=lambda: now[0])
    assert actions(breaker, ["ask", "ask", "ask"]) == ["continue", "ask_for_help", "ask_for_help"]
    now[0] += 29
    assert breaker.state == "open"
    now[0] += 1
    assert breaker.state == "half_open"
    breaker.record(trial)
    assert breaker.state == after


def test_the_attempt_limit_holds_without_a_trip():
    breaker = CircuitBreaker(max_attempts=3)
    assert actions(breaker, range(4)) == ["continue", "continue", "stop", "stop"]
    assert breaker.state == "closed"
    breaker.reset()
    assert actions(breaker, [3]) == ["continue"]


@pytest.mark.parametrize("settings", [{"max_attempts": 0}, {"similarity": 2}, {"degraded_mode": "panic"}])
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        CircuitBreaker(**settings)
