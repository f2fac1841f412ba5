"""Fits the model's weights: `python -m benchmarks.detection.fit PUBLIC` writes `detect/loops/weights.py`.

PUBLIC is the folder that `public_runs` writes. Only its `fitting` sources are read.

The real core measures every call once. The score of `detect/loops/score.py` is then run here on arrays, with the page
softened to a logistic step, and gradient descent maximises catches and turns saved less a price for each solved run
that is paged. A run weighs less the more runs its source has. Invented cases, plain and in disguise, keep
the model from learning what only the real runs' benchmarks have. Each weight keeps the sign that `SIGNS` gives it, so
that more repetition never lowers the score. Nothing is random.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import astuple

from benchmarks.detection.runs import Run, read_cases, read_corpus, scripted_cases
from benchmarks.support import SHARED
from stallwatch.config.detection import Rules
from stallwatch.detect import SessionState, ledger
from stallwatch.detect.loops import LoopMemory, LoopWatch
from stallwatch.detect.loops import weights as weights_module
from stallwatch.detect.loops.calls import Measures
from stallwatch.detect.loops.custom import CustomDetectors
from stallwatch.detect.loops.score import DEFAULT_LIMIT, is_partly_new
from stallwatch.events import ToolCall, Turn

NAMES = Measures.__struct_fields__
# Where each weight starts, and is drawn back to: its part in a step's weight, and in the share of the score kept.
PRIOR = {
    "bias": (-3.4, -0.6),
    "repeat": (1.2, 0.0),
    "second_look": (-1.0, 0.0),
    "change_since": (-0.8, 0.0),
    "news_since": (-0.4, 0.0),
    "similar_action": (0.5, 0.3),
    "reworded": (1.2, 0.3),
    "fresh_words": (-0.3, -0.3),
    "counts_on": (-0.8, 0.0),
    "listed": (-1.2, 0.0),
    "handed_out": (1.5, 0.0),
    "unchanged": (0.7, 0.0),
    "similar_result": (0.5, 1.0),
    "shows_new": (-1.2, 0.0),
    "new_lines": (-0.5, -0.5),
    "wanders": (-0.6, 0.0),
    "same_call_wanders": (2.0, 0.0),
    "misses_target": (2.4, 2.0),
    "counts_up": (-1.0, 0.0),
    "failed": (0.7, 1.0),
    "not_found": (-0.8, 0.0),
    "success": (-0.5, 0.0),
    "brief": (-0.3, 0.3),
    "echoes_new_word": (-1.5, -0.5),
    "rereads": (1.0, 0.0),
    "fails_again": (1.5, 0.0),
    "ran_dry": (3.0, 0.0),
    "refused": (1.5, 0.0),
    "accepted": (-0.5, 1.0),
    "remark": (0.3, 1.5),
}
START = np.array([PRIOR.get(name, (0.3, 0.2)) for name in NAMES])
EITHER_WAY = {"bias", "brief", "echoes_call", "accepted", "remark"}
SIGNS = np.array([0 if name in EITHER_WAY else np.sign(start) for name, start in zip(NAMES, START[:, 0], strict=True)])

# What is gained or lost, against 1 for catching all of a source of 100 runaways.
SAVED = 3.5
INTERRUPTED = 19.5
STUCK_CASES = 8.0
HEALTHY_CASES = 40.0
TRAINING_DISGUISES = {"alphabet": 0.4, "now_and_then": 0.2}
SHRINKAGE = 0.08
ROUNDS = 300
MAX_CALLS = 160

_HEADING = '''"""The model of `score.py`, written by `python -m benchmarks.detection.fit`.

For each of `calls.Measures`: its part in the logit of a step's weight, and in the logit of the share of the score kept.
"""
'''


class Sequence(NamedTuple):
    """One agent's calls. Each row has the measures, then the model's share, a fixed weight and keep, and the floor."""

    run: Run
    seqs: tuple[int, ...]
    rows: np.ndarray
    # What a page by each call is worth, as a share of what the run is worth.
    worth: np.ndarray
    importance: float


class _Recorder(LoopWatch):
    def __init__(self) -> None:
        # It never pages, so that what is measured does not depend on the weights of the day.
        super().__init__(Rules(), CustomDetectors(()), None, pages=False)
        self.calls: dict[int, list[tuple[int, tuple[float, ...]]]] = defaultdict(list)

    def observe_call(self, memory, track, event, mark):
        last_step = max((known.mark.step for known in memory.steps if known.seed == track.seed), default=0)
        carries_on = float(track.since < last_step)
        call, judgement, alarm = super().observe_call(memory, track, event, mark)
        is_fixed = judgement.share is None
        fixed = (
            judgement.weight * is_fixed,
            judgement.keep if is_fixed or not is_partly_new(call) else -1.0,
            judgement.floor,
            carries_on,
        )
        self.calls[track.seed].append((mark.seq, (*astuple(call.measures), judgement.share or 0.0, *fixed)))
        return call, judgement, alarm


def measure(run: Run, importance: float = 1.0) -> list[Sequence]:
    recorder, memory, state = _Recorder(), LoopMemory(), SessionState(session_id=run.session_id)
    for event in run.events:
        ledger.record(state, event, event.ts or 0.0, is_latest=True)
        if isinstance(event, Turn | ToolCall):
            recorder.observe(memory, [], event, (event.seq, state.steps, event.ts or 0.0))
    agents = sorted(recorder.calls.values(), key=len, reverse=True)
    is_bad = run.verdict in ("runaway", "stuck")
    sequences = []
    for calls in agents[: 1 if is_bad else None]:
        seqs, rows = zip(*calls[:MAX_CALLS], strict=True)
        sequences.append(
            Sequence(run._replace(events=[]), seqs, np.array(rows, np.float32), _worth(run, seqs), importance)
        )
    return [sequence for sequence in sequences if sequence.rows[:, len(NAMES) : -3].any()]


def _worth(run: Run, seqs: tuple[int, ...]) -> np.ndarray:
    """Per call, the worth of having paged by then. Summed from a page onwards, it gives that page's worth."""
    turns = np.array(run.turns())
    if run.verdict == "runaway":
        left = len(turns) - np.searchsorted(turns, seqs, side="right")
        value = (left > 0) + SAVED * left / len(turns)
    elif run.verdict == "stuck":
        value = (np.array(seqs) <= run.deadline).astype(float)
    else:
        value = -np.ones(len(seqs))
    return value - np.append(value[1:], 0)


def training_set(corpus: Iterable[Run], cases: Iterable[Run]) -> list[Sequence]:
    corpus, cases = [run for run in corpus if run.verdict != "other"], list(cases)
    counts = Counter((run.source, run.verdict) for run in corpus) + Counter(("", run.verdict) for run in cases)
    sequences = []
    for run in (*corpus, *cases):
        importance = {
            "runaway": 0.01 * (100 / max(counts[run.source, "runaway"], 50)) ** 0.3,
            "solved": INTERRUPTED * 0.07 / max(counts[run.source, "solved"], 100) ** 0.5,
            "stuck": STUCK_CASES / counts["", "stuck"],
            "healthy": HEALTHY_CASES / counts["", "healthy"],
        }[run.verdict]
        sequences += measure(run, importance)
        # Disguises are slow to make and to measure, and long coding runs would add little.
        if sum(len(str(getattr(event, "result", ""))) for event in run.events[:40]) < 20_000:
            for name, share in TRAINING_DISGUISES.items():
                sequences += measure(run.in_disguise(name), importance * share)
    return sequences


class _Batch:
    """All sequences at once, longest first, with the rows of each step in one slice."""

    def __init__(self, sequences: list[Sequence]) -> None:
        sequences = sorted(sequences, key=lambda sequence: -len(sequence.rows))
        steps = np.concatenate([np.arange(len(sequence.rows)) for sequence in sequences])
        order = np.argsort(steps, kind="stable")
        rows = np.concatenate([sequence.rows for sequence in sequences])[order]
        self.measures = np.ascontiguousarray(rows[:, : len(NAMES)])
        self.share, self.weight, self.keep, self.floor, self.carries_on = rows[:, len(NAMES) :].T.copy()
        self.worth = np.concatenate([sequence.worth * sequence.importance for sequence in sequences])[order]
        self.starts = np.append(0, np.cumsum(np.bincount(steps)))

    def gradient(self, weights: np.ndarray, softness: float, sharpness: float) -> np.ndarray:
        weight, keep = _logistic(self.measures @ weights.astype(np.float32)).T
        added, kept = self.weight + self.share * weight, np.where(self.keep < 0, keep, self.keep) * self.carries_on
        before, score, peak, is_peak = (np.zeros(len(added)) for _ in range(4))
        spans = [slice(start, stop) for start, stop in zip(self.starts, self.starts[1:], strict=False)]
        # Each step's rows continue the first rows of the step before.
        pairs = [
            (now, slice(last.start, last.start + now.stop - now.start))
            for last, now in zip([spans[0], *spans], spans, strict=False)
        ]
        for now, last in pairs:
            before[now] = score[last]
            score[now] = np.maximum(before[now] * kept[now] + added[now], self.floor[now])
            is_peak[now] = score[now] >= peak[last]
            peak[now] = np.maximum(score[now], peak[last])
        paged = _logistic(np.log(np.maximum(peak, 1e-3) / DEFAULT_LIMIT) / softness)
        # At a sharpness of 0 this is the slope of the log-likelihood, which also pulls at runs that are far from
        # right. At 1 it is the slope of the count itself, which gives those up.
        slope = np.where(self.worth > 0, paged**sharpness * (1 - paged), paged * (1 - paged) ** sharpness)
        by_peak = self.worth * slope / softness / np.maximum(peak, 1e-3)
        by_score = np.zeros(len(added))
        for now, last in reversed(pairs):
            by_score[now] = (by_score[now] + by_peak[now] * is_peak[now]) * (score[now] > self.floor[now])
            if now.start:
                by_peak[last] += by_peak[now] * (1 - is_peak[now])
                by_score[last] += by_score[now] * kept[now]
        by_weight = by_score * self.share * weight * (1 - weight)
        by_keep = by_score * before * self.carries_on * (self.keep < 0) * keep * (1 - keep)
        return self.measures.T @ np.stack([by_weight, by_keep], axis=1).astype(np.float32)


def _logistic(values: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(values / 2)


def fit(sequences: list[Sequence]) -> np.ndarray:
    """A row for each measure: its part in a step's weight, and in the share of the score that is kept."""
    batch = _Batch(sequences)
    start = START
    weights, mean, square = start.copy(), np.zeros_like(start), np.zeros_like(start)
    for done in np.arange(ROUNDS) / ROUNDS:
        slope = batch.gradient(weights, 0.16 - 0.08 * done, min(0.4 + 1.3 * done, 1.0)) - SHRINKAGE * (weights - start)
        # Adam, with a step that shrinks to nothing.
        mean, square = 0.9 * mean + 0.1 * slope, 0.98 * square + 0.02 * slope**2
        weights += 0.06 * (1 - done) * mean / (np.sqrt(square) + 1e-8)
        weights = np.where(weights * SIGNS[:, None] < 0, 0.0, weights)
    return weights.round(2) + 0.0


def shared_cases() -> list[Run]:
    return [*read_cases(SHARED / "cases"), *read_cases(SHARED / "failing" / "cases")]


def write(weights: np.ndarray) -> None:
    rows = (f'    "{name}": ({weight:.2f}, {keep:.2f}),\n' for name, (weight, keep) in zip(NAMES, weights, strict=True))
    Path(weights_module.__file__).write_text(f"{_HEADING}\nWEIGHTS = {{\n{''.join(rows)}}}\n", encoding="utf-8")


def fitting_runs(public: Path) -> list[Run]:
    folders = (SHARED / "corpus", SHARED / "corpus-recent", public / "fitting")
    return [run for folder in folders for run in read_corpus(folder)]


def fitting_cases() -> list[Run]:
    return [*shared_cases(), *scripted_cases(range(3))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("public", type=Path)
    write(fit(training_set(fitting_runs(parser.parse_args().public), fitting_cases())))


if __name__ == "__main__":
    main()
