import pytest

from stallwatch.errors import InputError
from stallwatch.lint import lint_text

GOAL = "Retry until it works."


@pytest.mark.parametrize(
    ("name", "source", "lines_left"),
    [
        ("p.md", f"{GOAL} <!-- stallwatch: ignore -->\n{GOAL}", [2]),
        ("p.md", f"<!-- stallwatch: ignore[open-ended-goal] -->\n{GOAL}\n{GOAL}", [3]),
        ("p.md", f"{GOAL} <!-- stallwatch: ignore[forced-tool-use] -->", [1]),
        ("p.txt", f"Retry until\nit works. # stallwatch: ignore\n\n{GOAL}", [4]),
        ("p.txt", f"{GOAL}\n\n# stallwatch: ignore-file[open-ended-goal, forced-tool-use]", []),
        ("p.yaml", f"a: |  # stallwatch: ignore\n  Hello.\n  {GOAL}\nb: {GOAL}", [4]),
        ("p.yaml", f"a: |\n  Hello.\n  {GOAL}\nb: {GOAL}  # stallwatch: ignore", [3]),
        ("p.yaml", f"a:\n  - {GOAL}  # stallwatch: ignore\n  - {GOAL}\n  - Be kind.", [3]),
        ("p.toml", f'# stallwatch: ignore\na = """\nHello.\n{GOAL}"""\nb = "{GOAL}"', [5]),
        ("p.py", f'a = """\n{GOAL}\n"""  # noqa  # stallwatch: ignore\nb = "{GOAL}"', [4]),
        ("p.py", f'# stallwatch: ignore\na = (\n    "Hello. "\n    "{GOAL}"\n)\nb = "{GOAL}"', [6]),
        ("p.json", f'{{"//": "stallwatch: ignore",\n"a": "{GOAL}",\n"b": "{GOAL}"}}', [3]),
    ],
)
def test_a_comment_covers_only_what_it_stands_by(name, source, lines_left):
    assert [finding.line for finding in lint_text(source, name)] == lines_left


def test_a_misspelt_rule_is_an_error():
    with pytest.raises(InputError, match=r"p\.md:2: there is no rule 'open-goal'"):
        lint_text(f"\n{GOAL} <!-- stallwatch: ignore[open-goal] -->", "p.md")
