"""Loop patterns: whether an agent repeats itself while learning and changing nothing."""

from stallwatch.detect.loops.memory import LoopMemory, Suspicion
from stallwatch.detect.loops.watch import LoopWatch, StepEvidence

__all__ = ["LoopMemory", "LoopWatch", "StepEvidence", "Suspicion"]
