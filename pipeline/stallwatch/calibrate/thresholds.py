"""Chooses thresholds per task type from the sessions that completed."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from msgspec import structs

from stallwatch.calibrate.bounds import sessions_needed, upper_bound
from stallwatch.config.detection import DetectionConfig, Rules, TaskTypeRules
from stallwatch.detect.baselines import LENGTHS, alert_line
from stallwatch.events import UNKNOWN
from stallwatch.scan.second_pass import SecondPass

# However quiet the history, a second identical call is a retry and twice the median is a hard task.
_FEWEST_REPEATS = 3.0
_SMALLEST_MULTIPLE = 2.0

Basis = Literal["own", "pooled", "too little"]


class Sample(NamedTuple):
    """One completed session: how far it went towards a loop page, and its length in medians."""

    loop_level: float
    length_multiple: float | None


class Choice(NamedTuple):
    task_type: str
    completed: int
    basis: Basis
    rules: Rules


class Calibration(NamedTuple):
    config: DetectionConfig
    choices: list[Choice]
    needed: int


def collect_samples(sessions: SecondPass) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = defaultdict(list)
    for session in sessions:
        state = session.state
        own = samples[state.task_type]
        if state.outcome != "completed":
            continue
        # Time limits are only ever loosened, so they matter only once they are reached.
        levels = [
            level for limit, level in session.peaks.items() if limit == "repeats" or (level >= 1 and limit != "custom")
        ]
        baseline = sessions.history.overall(state.task_type) if sessions.has_baseline(state.task_type) else None
        multiple = max(getattr(state, name) / alert_line(baseline, name, 1) for name in LENGTHS) if baseline else None
        own.append(Sample(max(levels, default=0.0), multiple))
    return samples


def choose_thresholds(samples: dict[str, list[Sample]], config: DetectionConfig, false_pages: float) -> Calibration:
    """A loop and a length can each pause a session, so each gets half of the share."""
    share = false_pages / 2
    needed = sessions_needed(share)
    large = {name for name, own in samples.items() if len(own) >= needed and name != UNKNOWN}
    pool = [sample for name, own in samples.items() if name not in large for sample in own]
    everything = [sample for own in samples.values() for sample in own]
    # A pool that is too small borrows from the rest, and must then also clear its own sessions.
    pools = [pool] if len(pool) >= needed else [everything, pool]
    task_types = dict(config.task_types)
    for name in sorted(large | (config.task_types.keys() & samples.keys())):
        changes = _fit([samples[name]] if name in large else pools, config.rules_for(name), share)
        task_types[name] = structs.replace(task_types.get(name, TaskTypeRules()), **changes)
    fitted = structs.replace(config, task_types=task_types, **_fit(pools, config.rules_for(""), share))
    pooled: Basis = "pooled" if len(everything) >= needed else "too little"
    choices = [
        Choice(name, len(own), "own" if name in large else pooled, fitted.rules_for(name))
        for name, own in sorted(samples.items())
    ]
    return Calibration(fitted, choices, needed)


def _fit(pools: list[list[Sample]], rules: Rules, share: float) -> dict[str, Any]:
    levels = [[sample.loop_level for sample in pool] for pool in pools]
    multiples = [[sample.length_multiple for sample in pool if sample.length_multiple is not None] for pool in pools]
    level, is_sure = _bound(levels, share)
    multiple, is_sure_of_multiple = _bound(multiples, share)
    # Without a bound that holds, a threshold may be loosened to clear the history, but never tightened.
    fewest = min(_FEWEST_REPEATS, rules.repeats) if is_sure else rules.repeats
    smallest = min(_SMALLEST_MULTIPLE, rules.turn_multiple) if is_sure_of_multiple else rules.turn_multiple
    return {
        "repeats": max(_just_above(1 + (rules.repeats - 1) * level), fewest),
        "wait_seconds": max(rules.wait_seconds, float(math.floor(rules.wait_seconds * level * (1 + 1e-5)) + 1)),
        "stalled_turns": max(rules.stalled_turns, math.floor(rules.stalled_turns * level + 1e-6) + 1),
        "turn_multiple": max(_just_above(multiple), smallest),
    }


def _bound(pools: Iterable[list[float]], share: float) -> tuple[float, bool]:
    pools = [pool for pool in pools if pool]
    bound = max((upper_bound(pool, share) for pool in pools), default=0.0)
    return bound, any(len(pool) >= sessions_needed(share) for pool in pools)


def _just_above(value: float) -> float:
    return math.floor(value * 10 + 1e-4 + 1) / 10
