import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch import ConfigError, DoomLoopDetector


def tracked(names, threshold=3):
    detector = DoomLoopDetector(threshold=threshold)
    for name in names:
        detector.track(name)
    return detector


def test_the_warning_names_the_tool_or_cycle_and_the_count():
    assert tracked(["read"] * 2).warning_message is None
    assert "called `read` 4 times" in tracked(["read"] * 4).warning_message
    assert "cycle `edit` -> `test` 3 times" in tracked(["plan", *["edit", "test"] * 3]).warning_message


def test_periods_go_to_ten():
    assert tracked("abcdefghij" * 3).doom_loop
    assert not tracked("abcdefghijk" * 3).doom_loop


def test_reset():
    detector = tracked("aaa")
    assert detector.sequence == ["a"] * 3
    detector.reset()
    detector.track("a")
    assert (detector.doom_loop, detector.sequence) == (False, ["a"])


def test_memory_is_bounded_and_the_count_is_not():
    detector = tracked("a" * 1000)
    assert len(detector.sequence) == 100
    assert "1000 times" in detector.warning_message


def test_a_threshold_of_one_is_refused():
    with pytest.raises(ConfigError):
        DoomLoopDetector(1)


@given(st.text("abc"), st.text("abc", max_size=12), st.integers(0, 5), st.integers(2, 4))
def test_it_agrees_with_the_definition(start, lap, laps, threshold):
    names = start + lap * laps
    loops = any(len(names) >= period and names.endswith(names[-period:] * threshold) for period in range(1, 11))
    assert tracked(names, threshold).doom_loop == loops
