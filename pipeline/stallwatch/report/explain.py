"""Says why: the causes, tools, example sessions and distribution behind each regression."""

from collections.abc import Mapping, Sequence
from itertools import count

import msgspec
import numpy as np

from stallwatch.client import segment
from stallwatch.report import queries
from stallwatch.report.causes import likely_causes
from stallwatch.report.change import Turns
from stallwatch.report.groups import Group, Sums
from stallwatch.report.model import Bin, Cause, Comparison, Example, Regression, ToolGrowth
from stallwatch.report.weeks import Week
from stallwatch.store import Store

_MOST_TOOLS = 3
# Of all growth in calls; smaller parts are noise.
_TOOL_SHARE_WORTH_NAMING = 0.1
_MOST_BINS = 20


def explain(
    store: Store, week: Week, regressed: Sequence[Comparison], turns: Mapping[str, tuple[Turns, Turns]], base_url: str
) -> list[Regression]:
    if not regressed:
        return []
    wholes = {row.task_type: Group(*map(_sums, turns[row.task_type])) for row in regressed}
    labels = queries.label_groups(store, week, wholes)
    causes = {name: likely_causes(whole, labels[name]) for name, whole in wholes.items()}
    calls = queries.tool_calls(store, week, list(wholes))
    longest = queries.longest_sessions(store, week, {name: _to_look_at(found) for name, found in causes.items()})
    return [
        Regression(
            **msgspec.structs.asdict(row),
            causes=causes[row.task_type],
            tools=_grown_tools(calls[row.task_type], row),
            examples=[
                Example(session_id=session_id, turns=length, url=f"{base_url}/sessions/{segment(session_id)}")
                for session_id, length in longest[row.task_type]
            ],
            distribution=_distribution(*turns[row.task_type]),
        )
        for row in regressed
    ]


def _sums(turns: Turns) -> Sums:
    return Sums(turns.sessions, turns.total, float((turns.lengths**2 * turns.counts).sum()))


def _to_look_at(causes: list[Cause]) -> tuple[str, str] | None:
    """The likeliest cause's sessions, unless the cause is that they went away."""
    present = (c for c in causes if c.kind != "mix" or c.current_share_percent > c.previous_share_percent)
    return next(((cause.label, cause.value) for cause in present), None)


def _grown_tools(calls: Mapping[str, tuple[int, int]], row: Comparison) -> list[ToolGrowth]:
    rates = {
        tool: (previous / row.previous.completed, current / row.current.completed)
        for tool, (previous, current) in calls.items()
    }
    growth = {tool: current - previous for tool, (previous, current) in rates.items() if current > 1.1 * previous}
    enough = _TOOL_SHARE_WORTH_NAMING * sum(growth.values())
    named = sorted((tool for tool in growth if growth[tool] >= enough), key=lambda tool: (-growth[tool], tool))
    return [
        ToolGrowth(tool=tool, previous_calls=rates[tool][0], current_calls=rates[tool][1])
        for tool in named[:_MOST_TOOLS]
    ]


def _distribution(previous: Turns, current: Turns) -> list[Bin]:
    """The last bin takes the longest few, so that one outlier does not squeeze the rest into a corner."""
    longest = max(week.quantile(0.98) or 0 for week in (previous, current))
    round_widths = (step * 10**power for power in count() for step in (1, 2, 5))
    width = next(width for width in round_widths if longest // width <= _MOST_BINS)
    bins = int(longest // width) + 1
    before, after = (
        np.bincount(np.minimum(week.lengths // width, bins - 1).astype(np.int64), week.counts, bins)
        for week in (previous, current)
    )
    return [
        Bin(from_turns=index * width, previous=int(before[index]), current=int(after[index])) for index in range(bins)
    ]
