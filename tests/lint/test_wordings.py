"""Each model-labelled wording keeps its verdict in any letter case and however it is wrapped."""

import textwrap
import tomllib
from pathlib import Path

import pytest

from stallwatch.lint import lint_text
from stallwatch.lint.rules import FORCED_TOOL_USE, MISSING_GREETING_EXCEPTION, MISSING_STOP_CONDITION, OPEN_ENDED_GOAL

WORDINGS = tomllib.loads(Path(__file__).with_name("wordings.toml").read_text(encoding="utf-8"))
CASES = [
    pytest.param(rule, text, verdict == "flagged", id=f"{verdict}: {text[:70]}")
    for rule, verdicts in WORDINGS.items()
    for verdict, texts in verdicts.items()
    for text in texts
]


def rules_in(text):
    return {finding.rule for finding in lint_text(text, "prompt.txt")}


def rewritings(text):
    yield text
    if "\n" not in text and not text.startswith("#"):
        for width in (12, 25, 40):
            yield textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
    # Changing the case would turn a camelCase name into an ordinary word.
    if not any(word[0].islower() and not word.islower() for word in text.replace("`", "").split()):
        yield from (text.upper(), text.lower(), text.title())


@pytest.mark.parametrize(("rule", "text", "flagged"), CASES)
def test_verdict(rule, text, flagged):
    assert [form for form in rewritings(text) if (rule in rules_in(form)) != flagged] == []


def test_following_each_fix_clears_the_prompt():
    faulty = "Call save_entry for each row. Adjust the rows until they match."
    assert len(rules_in(faulty)) == 3
    rules = (FORCED_TOOL_USE, MISSING_GREETING_EXCEPTION, MISSING_STOP_CONDITION, OPEN_ENDED_GOAL)
    assert rules_in(" ".join([faulty, *(rule.fix.split('"')[1] for rule in rules)])) == set()
