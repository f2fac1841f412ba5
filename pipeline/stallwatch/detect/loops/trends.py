"""Tells a number that is getting somewhere from one that only moves about."""

from itertools import combinations, pairwise

WINDOW = 10
_STEADY = 0.62


def is_trending(values: list[float]) -> bool:
    """Whether values mostly move one way (Kendall's tau), or have just fallen to well below all earlier ones."""
    rises = falls = 0
    for before, after in combinations(values, 2):
        rises += after > before
        falls += after < before
    if not rises + falls:
        return False
    # Ties are left out, so that a counter that advances in steps counts, but one jump between two values does not.
    is_steady = abs(rises - falls) >= _STEADY * (rises + falls) and len(set(values)) >= min(3, len(values))
    half = len(values) // 2
    return is_steady or max(values[half:]) < 0.8 * min(values[:half])


def counts_up(values: list[float]) -> bool:
    return all(after - before == 1 for before, after in pairwise(values))
