"""agent-loop-guard for its scores alone, never for its time.

Its edit distance, in pure Python, is too slow for the whole corpus, so RapidFuzz computes the same number here.
`benchmarks.peers` checks that the alarms are the same on every session that the unchanged package gets through.
"""

from loop_guard import similarity
from rapidfuzz.distance import Levenshtein

from benchmarks.peer_drivers.agent_loop_guard import alarms

__all__ = ["alarms"]

similarity.normalized_edit_distance = Levenshtein.normalized_distance
