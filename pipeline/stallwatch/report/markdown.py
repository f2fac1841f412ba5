"""The report as Markdown."""

import re
from collections.abc import Iterator

from stallwatch.report import table, wording
from stallwatch.report.model import Comparison, Regression, Report

# An underscore inside a word is not markup, and task types are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~&$!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def render_markdown(report: Report) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"# Weekly report, {report.week}"
    yield _text(wording.period(report))
    yield _text(wording.headline(report))
    if not report.finished:
        yield f"> {wording.unfinished(report)}"
    for regression in report.regressions:
        yield f"## Regression: {_text(regression.task_type)}"
        yield f"From {wording.describe_rise(regression)}."
        yield "\n".join(f"- {line}" for line in _reasons(regression))
    if fallen := wording.with_fallen_completions(report):
        yield "## Completions fell"
        yield "\n".join(f"- In {_text(row.task_type)}, {wording.describe_fall(row)}" for row in fallen)
    for title, rows in (("Task types", report.task_types), ("Not compared", report.not_compared)):
        if rows:
            yield f"## {title}"
            yield _table(rows)
    yield wording.rule(report)


def _reasons(row: Regression) -> Iterator[str]:
    yield from map(_text, wording.reasons(row))
    if row.examples:
        links = (f"[{_text(example.session_id)}](<{example.url}>) ({example.turns} turns)" for example in row.examples)
        yield f"Examples: {', '.join(links)}."


def _table(rows: list[Comparison]) -> str:
    alignments = ["--:" if header in table.NUMERIC else "---" for header in table.HEADERS]
    lines = [table.HEADERS, alignments, *(map(_text, table.cells(row).values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(text: str) -> str:
    # A zero-width space keeps "@name" from notifying anyone where the report is pasted.
    return _MARKUP.sub(r"\\\g<0>", _UNPRINTABLE.sub(" ", text)).replace("@", "@\u200b")
