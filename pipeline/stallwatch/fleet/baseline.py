"""Baselines from the store. They agree with those that `detect.BaselineHistory` builds from files."""

from typing import Any

from stallwatch.config import Config
from stallwatch.detect.baselines import LENGTHS, MAX_SAMPLE
from stallwatch.events import UNKNOWN, Baseline, Spread
from stallwatch.store import Store
from stallwatch.store.filter import milliseconds

_IN_WINDOW = """
    last_event_at BETWEEN fromUnixTimestamp64Milli({since:Int64}) AND fromUnixTimestamp64Milli({until:Int64})
    AND task_type != {unknown:String}
"""
# The same test as `detect.baselines.feeds_baseline`.
_HEALTHY = "outcome = 'completed' AND NOT stuck"
_SAMPLE = f"""
    SELECT task_type, turns, tool_calls, seconds FROM sessions WHERE {_IN_WINDOW} AND {_HEALTHY}
    ORDER BY last_event_at DESC, turns DESC, tool_calls DESC, seconds DESC LIMIT {MAX_SAMPLE} BY task_type
"""
# ClickHouse's plain `median` samples, and `quantileExact(0.5)` does not average the two middle values.
_SPREADS = ", ".join(
    f"quantileExactInclusive(0.5)({name}) AS {name}_median, toFloat64(quantileExact(0.9)({name})) AS {name}_p90"
    for name in LENGTHS
)


def baselines(store: Store, config: Config, now: float) -> list[Baseline]:
    """One for each task type with a healthy completed session in the window. Detection ignores a small one."""
    rows = store.query(
        f"SELECT task_type, count() AS sample, {_SPREADS} FROM ({_SAMPLE}) GROUP BY task_type ORDER BY task_type",
        _window(config, now),
    )
    return [
        Baseline(
            task_type=row["task_type"],
            sessions=row["sample"],
            **{name: Spread(row[f"{name}_median"], row[f"{name}_p90"]) for name in LENGTHS},
        )
        for row in rows
    ]


def usual_avg_turns(store: Store, config: Config, until: float) -> dict[str, float]:
    """The mean turns of each baseline's sessions. A mean is judged against a mean, since turns have a long tail."""
    rows = store.query(
        f"SELECT task_type, avg(turns) AS mean FROM ({_SAMPLE}) GROUP BY task_type HAVING count() >= {{needed:UInt64}}",
        _window(config, until) | {"needed": config.detection.baseline_min_sessions},
    )
    return {row["task_type"]: row["mean"] for row in rows}


def _window(config: Config, until: float) -> dict[str, Any]:
    since = until - config.detection.baseline_days * 86400
    return {"since": milliseconds(since), "until": milliseconds(until), "unknown": UNKNOWN}
