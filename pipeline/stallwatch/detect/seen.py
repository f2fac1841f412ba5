"""Which `seq` numbers a session has had, as a flat sorted list of [start, end) runs."""

from bisect import bisect_right

# An event that comes later than this many gaps is taken for a copy.
MAX_RUNS = 128


def mark_seen(runs: list[int], seq: int) -> bool:
    """Add `seq`; False if it was there already. An event that is only late fills its gap."""
    if runs and runs[-1] == seq:
        runs[-1] += 1
        return True
    at = bisect_right(runs, seq)
    if at % 2:
        return False
    runs[at:at] = seq, seq + 1
    if at + 2 < len(runs) and runs[at + 2] == seq + 1:
        del runs[at + 1 : at + 3]
    if at and runs[at - 1] == seq:
        del runs[at - 1 : at + 1]
    if len(runs) > 2 * MAX_RUNS:
        del runs[1:3]
    return True
