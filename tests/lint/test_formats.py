"""Findings stand on the right line in every format."""

import gzip
import json
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.errors import InputError
from stallwatch.lint import lint_text
from stallwatch.lint.files import lint_file, prompt_files

# In each source, the demand starts on every line that has "must", apart from those marked as decoys.
SOURCES = {
    "wrapped.md": """
        # Role
        <!-- decoy: you must use the provided tools -->
        > Be brief. You must
        > use the provided
        > tools.
        ```text
        You must call a tool.
        ```
        """,
    "blocks.yaml": """
        # decoy: you must use the provided tools
        literal: &shared !custom |-  # decoy: you must use tools
          Be brief.

          You must use the
          provided tools.
        folded: >
          Be brief. You
          must use the provided tools.
        again: *shared
        plain: Be brief.
          You must use tools.
        double: "Be brief.\\nBe kind.\\n\\
          You must use\\x20tools."
        single: 'It''s simple:
          you must use tools.'
        ---
        rules:
          - never guess
          - you must use tools
          - be kind
        """,
    "escapes.json": """
        {"é\\ud83d\\ude00": 1,
         "system": "One.\\nTwo \\"quoted\\" \\ud83d\\ude00.\\r\\nYou must use the\\nprovided to\\u006fls.",
         "lines": ["Be brief.",
                   "You must use the",
                   "provided tools"], "name": "x"}
        """,
    "lines.jsonl": """
        {"prompt": "Be brief."}
        {"prompt": "You must use tools."}
        """,
    "strings.toml": """
        # decoy: "you must use tools"
        basic = "One.\\nTwo # three.\\nYou must use tools."
        multi = \"""
        Be "brief". \\
            You must use \\
            the provided tools.\"""
        [raw]
        literal = '''C:\\new
        Don't guess.
        You must use tools.'''
        """,
    "literals.py": """
        '''Decoy: you must call connect_all first.'''
        # decoy: "You must use tools."
        JOINED = (
            "Be brief.\\n\\n"  # it's a decoy: you must use tools
            f"Greet {user['name']!r:>{width}}. "
            'You must use the pro'
            "vided tools."
        )
        ADDED = ("Be brief. "
            + "You must call " + tool_name + " before every reply.")
        def prompt(name):
            return f'''\\
        Hello {name}, {{braces}}.

        You must use
        the provided tools.'''
        RAW = rf"C:\\new {x}. You must use tools."
        class Coach(Signature):
            '''You are a coach.
            You must use tools.'''
        """,
}


def forced_lines(source, name):
    return [finding.line for finding in lint_text(source, name) if finding.rule == "forced-tool-use"]


@pytest.mark.parametrize("name", SOURCES)
def test_lines(name):
    source = textwrap.dedent(SOURCES[name])
    lines = enumerate(source.lower().split("\n"), 1)
    assert forced_lines(source, name) == [number for number, line in lines if "must" in line and "decoy" not in line]


@given(
    before=st.lists(st.text("abc \"'\\#:é😀\t\u2028", max_size=60), max_size=6),
    style=st.sampled_from([None, "|", ">", '"', "'"]),
    width=st.integers(20, 100),
)
def test_the_line_is_right_however_a_library_writes_the_string(before, style, width):
    data = {"other": before, "prompt": "\n".join([*before, "", "Note. You must use the provided tools."])}
    written = {
        "p.yaml": yaml.dump(data, default_style=style, width=width, allow_unicode=True),
        "p.json": json.dumps(data, indent=2),
        "p.py": "PROMPT = (\n" + "".join(f"    {line!r}\n" for line in data["prompt"].splitlines(True)) + ")\n",
    }
    for name, source in written.items():
        assert forced_lines(source, name) == [source.count("\n", 0, source.index("must")) + 1], source


def test_each_prompt_in_a_file_needs_its_own_safeguards():
    source = (
        "safe: Call save_goal for new goals, then stop. Use no tools in the greeting.\n"
        "unsafe: Call save_goal for new goals.\n"
    )
    found = [(finding.line, finding.rule) for finding in lint_text(source, "p.yaml")]
    assert found == [(2, "missing-greeting-exception"), (2, "missing-stop-condition")]


def test_safeguards_may_be_a_separate_part_of_the_prompt():
    source = (
        'RULES = "After saving, stop. Use no tools in the greeting."\nPROMPT = f"Call save_goal for goals. {RULES}"\n'
    )
    assert lint_text(source, "p.py") == []


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("p.json", '{"a": 1,\n"b": }', "p.json:2: not valid JSON"),
        ("p.yaml", "a: 1\nb: [\nc: }", "p.yaml:3: not valid YAML"),
        ("p.yaml", "a: \x07", "p.yaml: unacceptable character"),
        ("p.toml", "a = 1\nb = ", "p.toml: not valid TOML"),
        ("p.py", "a = 1\ndef (:", "p.py:2: not valid Python"),
        ("p.json", "[" * 100_000, "p.json: nested too deeply"),
        ("p.yaml", "[" * 100_000, "p.yaml: nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_an_error_with_its_place(name, source, message):
    with pytest.raises(InputError, match=message):
        lint_text(source, name)


@given(
    st.lists(st.sampled_from([*"\"'\\\n\f#-:|>,.{}[] ", "must use tools", "until they match", "\\u", "İ", "ﬁ", "½"]))
)
def test_any_text_gives_findings_on_its_lines_or_a_clear_error(pieces):
    source = "".join(pieces)
    for suffix in ("txt", "json", "yaml", "toml", "py"):
        try:
            findings = lint_text(source, f"p.{suffix}")
        except InputError:
            assert suffix != "txt"
        else:
            assert all(1 <= finding.line <= source.count("\n") + 1 for finding in findings)


def test_a_compressed_file_reads_like_the_plain_one(tmp_path):
    source = "# You must use the provided tools.\r\nprompt: Never skip tool calls.\r\n"
    (tmp_path / "agent.YAML.gz").write_bytes(gzip.compress(source.encode("utf-16")))
    (file,) = prompt_files([tmp_path])
    assert {finding.line for finding in lint_file(file)} == {2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(gzip.compress(b"Be brief.")[:-9], "cut off"), (gzip.compress(b" " * 3_000_000), "limit of 2 MiB")],
    ids=["cut off", "too large"],
)
def test_a_bad_compressed_file_is_refused(tmp_path, content, cause):
    (tmp_path / "prompt.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        lint_file(tmp_path / "prompt.txt")
