"""The geometry of the page's charts, in percent of their box, so that they stretch without a script."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.report.model import Bin, Report


class ChangeScale(NamedTuple):
    """One axis for all task types, in ratios, so that halving is as far from no change as doubling."""

    low: float
    high: float

    @classmethod
    def of(cls, report: Report) -> "ChangeScale":
        ends = [_log_ratio(end) for row in report.task_types for end in row.interval_percent or ()]
        return cls(min([-0.3, *ends]), max([_log_ratio(report.regression_percent) + 0.15, *ends]))

    def x(self, change_percent: float) -> str:
        return _percent(0.03 + 0.94 * (_log_ratio(change_percent) - self.low) / (self.high - self.low))


class Column(NamedTuple):
    """A bin of the distribution. Heights are shares of each week, so that weeks of any size compare."""

    x: float
    width: float
    previous: float
    current: float
    label: str
    title: str


def columns(bins: Sequence[Bin]) -> list[Column]:
    previous, current = sum(part.previous for part in bins), sum(part.current for part in bins)
    tallest = max(max(part.previous / previous, part.current / current) for part in bins)
    labelled_every = 2 if len(bins) <= 12 else 5
    return [
        Column(
            x=round(100 * index / len(bins), 2),
            width=round(100 / len(bins), 2),
            previous=round(100 * part.previous / previous / tallest, 1),
            current=round(100 * part.current / current / tallest, 1),
            label="" if index % labelled_every else _span(bins, index, short=True),
            title=f"{_span(bins, index)} turns: {part.current:,} this week, {part.previous:,} the week before",
        )
        for index, part in enumerate(bins)
    ]


def trend_runs(averages: Sequence[float | None]) -> list[list[tuple[float, float]]]:
    """Points in runs that break at a week without completed sessions. It takes a doubling to fill the height."""
    known = [average for average in averages if average is not None] or [0]
    middle, span = (max(known) + min(known)) / 2, max(max(known) - min(known), min(known), 1)
    runs: list[list[tuple[float, float]]] = [[]]
    for index, average in enumerate(averages):
        if average is None:
            runs.append([])
        else:
            runs[-1].append(
                (round(100 * index / (len(averages) - 1), 1), round(50 - 100 * (average - middle) / span, 1))
            )
    return [run for run in runs if len(run) > 1]


def _span(bins: Sequence[Bin], index: int, *, short: bool = False) -> str:
    first = bins[index].from_turns
    if index == len(bins) - 1:
        return f"{first:,}+"
    last = bins[index + 1].from_turns - 1
    return f"{first:,}" if short or last == first else f"{first:,} to {last:,}"


def _log_ratio(change_percent: float) -> float:
    return math.log(min(max(1 + change_percent / 100, 0.1), 20))


def _percent(share: float) -> str:
    return f"{100 * share:.1f}%"
