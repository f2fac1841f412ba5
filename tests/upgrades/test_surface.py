"""A program or config written against a release keeps working in every later one."""

from pathlib import Path

import pytest

from stallwatch import load_config
from stallwatch.detect import Detector, decode_state
from stallwatch.errors import NewerDataError
from tests.support.script import Script
from tests.upgrades.surface import surface

RELEASED = Path(__file__).parent / "v1"


def test_the_public_surface_is_the_listed_one():
    listed, current = set((RELEASED / "surface.txt").read_text(encoding="utf-8").splitlines()), set(surface())
    assert sorted(listed - current) == [], "these were released and must stay"
    assert sorted(current - listed) == [], "add these to v1/surface.txt, which promises them for good"


def test_a_released_config_loads():
    config = load_config(RELEASED / "stallwatch.toml")
    rules = config.detection.rules_for("deploy")
    assert (rules.repeats, rules.budget.turns, rules.tools["job_*"].wait_seconds) == (6, 80, 7200)
    assert (config.kafka.topic_prefix, config.server.port, len(config.destinations)) == ("agents", 9100, 1)


def test_released_state_carries_on_with_the_loop_that_it_was_in():
    """`v1/state.bin` is the state after the first three of these calls."""
    script = Script()
    for _ in range(4):
        script.step("look", {"at": "sky"}, "grey")
    state, detector = decode_state((RELEASED / "state.bin").read_bytes()), Detector()
    (page,) = [alert for event in script.events for alert in detector.observe(state, event, event.ts)]
    assert (page.seq, page.evidence["onset_seq"], state.turns) == (8, 2, 4)


def test_newer_state_is_refused():
    with pytest.raises(NewerDataError, match="format version 2"):
        decode_state(b"\x02anything")
