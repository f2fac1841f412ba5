import random

import pytest

from stallwatch.events import Turn
from tests.support.detection import pages_of
from tests.support.healthy_sessions import HEALTHY
from tests.support.script import Script
from tests.support.stuck_sessions import STUCK

SEEDS = range(10)


def built(build, seed):
    script = Script()
    build(script, random.Random(seed))
    return script


@pytest.mark.parametrize("kind", STUCK)
def test_a_stuck_session_is_paged_once_and_in_time(kind):
    build, pattern, by_turn = STUCK[kind]
    for seed in SEEDS:
        script = built(build, seed)
        pages = pages_of(script)
        assert len(pages) == 1, seed
        turns = sum(
            isinstance(event, Turn) and event.role == "assistant" for event in script.events[: pages[0].seq + 1]
        )
        assert turns <= by_turn, seed
        assert pattern in (None, pages[0].evidence["pattern"]), seed


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_work_is_not_paged(kind):
    for seed in SEEDS:
        assert [page.summary for page in pages_of(built(HEALTHY[kind], seed))] == [], seed
