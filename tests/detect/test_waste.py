"""What a loop cost: the looping agent's own turns, inside each loop."""

import pytest

from tests.support.detection import run
from tests.support.script import Script
from tests.support.stuck_sessions import source_file


def summary_of(script):
    return run(script)[1].summary()


def beside_a_sibling(agent, sibling, args):
    script = Script()
    for n in range(8):
        script.step("read", args, source_file("plan"), agent=agent)
        script.step("read", {"file": f"part{n}"}, source_file(f"part{n}"), agent=sibling)
    return script


def test_the_answer_after_a_loop_is_no_waste():
    script = Script()
    for _ in range(5):
        script.step("look", {"at": "sky"}, "grey")
    assert summary_of(script.say("The sky is grey.").end()).waste.turns == 5


def test_each_loop_is_charged_its_own_turns():
    script = Script()
    for tool, useful_steps in {"look": 4, "listen": 4, "smell": 4, "taste": 3, "touch": 3}.items():
        for _ in range(8):
            script.step(tool, {"at": "sky"}, f"Too far to {tool}.")
        for n in range(useful_steps):
            script.step("read", {"file": f"{tool}{n}"}, source_file(f"{tool}{n}"))
    summary = summary_of(script.end())
    assert (summary.usage.turns, summary.waste.turns) == (58, 40)
    assert [loop.turns for loop in summary.loops] == [8] * 5


@pytest.mark.parametrize(
    ("agent", "sibling", "file"),
    [("coder", "critic", "plan.py"), ("main", "helper", "main.py"), ("coder", "test", "latest.txt")],
)
def test_a_siblings_work_is_not_billed_and_hides_no_loop(agent, sibling, file):
    waste = summary_of(beside_a_sibling(agent, sibling, {"file": file})).waste
    assert (waste.turns, waste.tokens) == (8, 8000)


@pytest.mark.parametrize(("sibling", "file"), [("Critic", "logs/critic_out.txt"), ("研究员", "研究员的进度")])
def test_watching_a_sibling_at_work_is_no_waste(sibling, file):
    assert summary_of(beside_a_sibling("lead", sibling, {"file": file})).loops == []
