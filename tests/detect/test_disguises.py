"""What a harness adds to calls and results neither hides a loop nor makes one."""

import pytest

from tests.support.detection import pages_of, run
from tests.support.disguises import DISGUISES, disguised
from tests.support.script import Script
from tests.support.stuck_sessions import WORDS, source_file

# Noise that is not on every result cannot be learned.
LEARNED = [name for name in DISGUISES if name != "now_and_then"]


def at_work():
    script = Script()
    for word in WORDS[:5]:
        script.step("shell", {"command": f"cat {word}.py"}, source_file(word, 12))
        script.step("shell", {"command": f"touch {word}.done"}, "Done.")
    return script


def pages_in(disguise, script, seed=0):
    script.events = disguised(script.events, DISGUISES[disguise], seed)
    return pages_of(script)


@pytest.mark.parametrize("disguise", LEARNED)
@pytest.mark.parametrize("answer", ["No such branch: release", "On branch main\nYour branch is up to date."])
def test_the_fourth_equal_call_pages(disguise, answer):
    script = at_work()
    seqs = [script.step("shell", {"command": "git switch release"}, answer).events[-1].seq for _ in range(9)]
    assert [page.seq for page in pages_in(disguise, script)] == [seqs[3]]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_short_answers_to_new_calls_are_not_paged(disguise):
    script = at_work()
    for word in WORDS[5:25]:
        script.step("shell", {"command": f"head -1 {word}.txt"}, f"{word.title()} was written by {word[::-1]}.")
    assert pages_in(disguise, script) == []


def test_a_long_footer_does_not_hide_a_failure_that_repeats_from_the_first_call():
    script = Script()
    for _ in range(4):
        script.step("sql", {"query": "SELECT name FROM owners"}, "Unknown table 'owners'", status="error")
    assert [page.seq for page in pages_in("workspace", script)] == [script.events[-1].seq]


def test_progress_inside_a_long_footer_still_counts():
    script = at_work()
    for left in range(30, 0, -1):
        script.step("shell", {"command": "./migrate --batch"}, f"Moved one batch.\n{left * 500} rows to go")
    assert pages_in("workspace", script) == []


def test_a_line_that_changes_only_now_and_then_is_content():
    script = Script()
    for word in WORDS[:6]:
        script.step("act", {"do": f"look {word}"}, f"Here stands the old {word[::-1]}.\nLives left: 40\nDaylight")
        script.step("rest", {}, f"You dream of {word}.\nLives left: 40\nDaylight")
    for left in range(39, 27, -1):
        script.step("act", {"do": "strike"}, f"You hit the troll.\nLives left: {left}\nDaylight")
    assert pages_of(script) == []


def test_jobs_that_are_polled_in_turn_keep_their_progress():
    script = Script()
    for done in range(5, 100, 5):
        for job in ("index", "backup", "export"):
            script.step("job", {"name": job}, f"Job {job}\nState: active\nProgress: {done}%\nOwner: ops")
    assert pages_of(script) == []


def test_an_exit_code_in_every_result_is_still_read():
    script = Script()
    script.step("shell", {"command": "ls"}, "app.py\n[exit code 0]")
    for word in WORDS[:12]:
        script.step("shell", {"command": f"./deploy --via {word}"}, "Zugriff verweigert\n[exit code 3]")
    assert [page.evidence["pattern"] for page in pages_of(script)] == ["same_error"]


@pytest.mark.parametrize("tools", [("work", "check"), ("check", "work"), ("check", "work", "note")])
@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("after_other_work", [False, True])
def test_progress_that_several_tools_report_is_content(tools, as_json, after_other_work):
    script, left = at_work() if after_other_work else Script(), 4000
    answers = {"work": "Moved one more part", "check": "Sums match in both stores", "note": "Journal is written"}
    for tool in tools * 25:
        left -= 150 * (tool == "work")
        fields = {"outcome": answers[tool], "remaining_rows": left, "table": "orders"}
        script.step(tool, {}, fields if as_json else "\n".join(f"{name}: {value}" for name, value in fields.items()))
    assert pages_of(script) == []


def test_a_failing_suite_that_improves_with_each_upload_is_not_paged():
    script = at_work()
    for passed, word in enumerate(WORDS[:16], 2):
        report = f"Rejected\nFirst wrong answer: case {word[::-1]}\nPassed {passed} of 20 cases\nLanguage: python"
        script.step("submit", {"code": source_file(word, 6)}, report, status="error")
    assert pages_of(script) == []


def test_a_position_that_every_move_changes_is_content():
    script = at_work()
    for place, (move, answer) in enumerate([("walk", "One pace on"), ("climb", "Up one more rung")] * 20):
        script.step(move, {}, f"{answer}\nDistance to the dock: {400 - 9 * place} m\nGripper open")
    assert pages_of(script) == []


def test_an_error_that_opens_every_result_is_still_read():
    script = Script()
    for word in WORDS[:3]:
        script.step(f"open_{word}", {}, f"Error: the page did not load\nWaited for the {word[::-1]} panel")
    assert run(script)[1].memory.steps[-1].failed
