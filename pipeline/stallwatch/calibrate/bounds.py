"""The order statistic that keeps false pages under a share, whatever the distribution."""

import math
from collections.abc import Sequence


def sessions_needed(share: float) -> int:
    """A new session exceeds the highest of n earlier ones with a chance of at most 1 / (n + 1)."""
    return math.ceil(1 / share - 1 - 1e-9)


def upper_bound(values: Sequence[float], share: float) -> float:
    """A value that a new session like these exceeds with a chance of at most `share`.

    With fewer than `sessions_needed(share)` values no such bound exists, and this is their maximum.
    """
    rank = math.ceil((len(values) + 1) * (1 - share) - 1e-9)
    return sorted(values)[min(max(rank, 1), len(values)) - 1]
