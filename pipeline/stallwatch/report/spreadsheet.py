"""The report as CSV, a row for each task type."""

import csv
import io

import msgspec

from stallwatch.report.model import Comparison, Figures, Regression, Report

_COLUMNS = (
    "week",
    "finished",
    "task_type",
    "status",
    "change_percent",
    "interval_low_percent",
    "interval_high_percent",
    "completions_fell",
    *Figures.__struct_fields__,
    *(f"previous_{name}" for name in Figures.__struct_fields__),
    "likely_cause",
    "grown_tools",
)
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def render_csv(report: Report) -> str:
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet which splits at semicolons or tabs finds no cell inside a name.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_COLUMNS)
    regressions = {row.task_type: row for row in report.regressions}
    for row in (*report.task_types, *report.not_compared):
        writer.writerow(map(_cell, _values(report, row, regressions.get(row.task_type))))
    return text.getvalue()


def _values(report: Report, row: Comparison, regression: Regression | None) -> list[object]:
    return [
        report.week,
        report.finished,
        row.task_type,
        row.status,
        row.change_percent,
        *(row.interval_percent or (None, None)),
        row.completions_fell,
        *msgspec.structs.astuple(row.current),
        *msgspec.structs.astuple(row.previous),
        regression.causes[0].summary if regression and regression.causes else "",
        ", ".join(tool.tool for tool in regression.tools) if regression else "",
    ]


def _cell(value: object) -> object:
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r", "\n"))):
        return f"'{value}"
    return round(value, 2) if isinstance(value, float) else value
