"""Each story is two weeks of (version, average turns, sessions), under unrelated labels as well."""

import random

import pytest

from stallwatch.report import weekly_report
from tests.support.script import MONDAY
from tests.support.store import summary
from tests.support.weeks import WEEK, WEEK_SECONDS

STORIES = {
    "partial rollout": ([("v7", 10, 90)], [("v7", 10, 30), ("v8", 22, 60)], [("v8", "new")]),
    "full rollout": ([("v7", 10, 90)], [("v8", 22, 90)], [("v8", "new")]),
    "one straggler": ([("v7", 10, 90)], [("v7", 10, 1), ("v8", 22, 90)], [("v8", "new")]),
    "small and very long": ([("v7", 10, 90)], [("v7", 10, 75), ("v8", 70, 15)], [("v8", "new")]),
    "one of two new": ([("v7", 10, 90)], [("v8", 30, 45), ("v9", 10, 45)], [("v8", "new")]),
    "both of two new": (
        [("v7", 10, 90)],
        [("v7", 10, 30), ("v8", 28, 30), ("v9", 22, 30)],
        [("v8", "new"), ("v9", "new")],
    ),
    "canary widened": ([("v7", 10, 90), ("v8", 25, 6)], [("v7", 10, 30), ("v8", 25, 60)], [("v8", "mix")]),
    "mix": ([("easy", 5, 80), ("hard", 25, 20)], [("easy", 5, 30), ("hard", 25, 70)], [("hard", "mix")]),
    "only hard left": ([("easy", 5, 50), ("hard", 25, 40)], [("hard", 25, 90)], [("hard", "mix")]),
    "easy left many": (
        [("easy", 3, 100), *((name, 20, 15) for name in "abcdef")],
        [(name, 20, 15) for name in "abcdef"],
        [("easy", "mix")],
    ),
    "within": ([("a", 10, 45), ("b", 10, 45)], [("a", 10, 45), ("b", 26, 45)], [("b", "within")]),
    "within the shorter": ([("a", 5, 70), ("b", 20, 20)], [("a", 15, 70), ("b", 20, 20)], [("a", "within")]),
    "unlabelled": ([("v7", 10, 90)], [("v7", 10, 30), (None, 22, 60)], [("", "new")]),
    "everywhere": ([("a", 10, 45), ("b", 10, 45)], [("a", 20, 45), ("b", 20, 45)], []),
    "everywhere in proportion": ([("easy", 5, 60), ("hard", 30, 30)], [("easy", 10, 60), ("hard", 60, 30)], []),
    "new but innocent": ([("v7", 10, 90)], [("v7", 20, 30), ("v8", 20, 60)], []),
    "constant": ([("v7", 10, 90)], [("v7", 20, 90)], []),
}


def add_story(store, name, *weeks, other_labels=lambda week, version, draw: {}):
    draw, sessions = random.Random(name), []
    for week, groups in enumerate(weeks):
        for version, mean, count in groups:
            for _ in range(count):
                labels = {"region": draw.choice("ew"), "team": draw.choice("pqrst"), "request": str(draw.random())}
                labels |= ({"version": version} if version else {}) | other_labels(week, version, draw)
                turns, at = round(mean * draw.uniform(0.7, 1.3)), MONDAY + (week - 1) * WEEK_SECONDS
                sessions.append(summary(f"{name}{len(sessions)}", name, at=at, turns=turns, labels=labels))
    store.insert_sessions(sessions)


def test_each_story_gets_its_cause_and_no_other(store, store_config):
    for name, (previous, current, _) in STORIES.items():
        add_story(store, name, previous, current)
    found = {
        row.task_type: [(cause.label, cause.value, cause.kind) for cause in row.causes]
        for row in weekly_report(store, store_config, WEEK).regressions
    }
    assert found == {name: [("version", *cause) for cause in story[2]] for name, story in STORIES.items()}


def test_the_true_cause_comes_before_labels_that_only_go_with_it(store, store_config):
    def companions(week, version, draw):
        model = "large" if version == "v8" and draw.random() < 0.8 else "small"
        return {
            "a_model": model,
            "a_zone": "in" if version == "v8" or draw.random() < 0.5 else "out",
            "build": f"b{week}",
        }

    add_story(store, "refund", [("v7", 10, 90)], [("v7", 10, 45), ("v8", 26, 45)], other_labels=companions)
    (regression,) = weekly_report(store, store_config, WEEK).regressions
    first, *others = regression.causes
    assert (first.label, first.value, first.current_share_percent) == ("version", "v8", 50)
    assert first.explains_percent == pytest.approx(100, abs=10)
    assert {cause.label for cause in others} == {"a_model", "a_zone"}
