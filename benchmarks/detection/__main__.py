"""The scores in docs/detection.md: `python -m benchmarks.detection PUBLIC [PART ...]`.

PUBLIC is the folder that `public_runs` writes. `left-out` fits the weights again without each source in turn and
scores that source, which takes some minutes. The other parts use the weights that are shipped.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.detection import fit
from benchmarks.detection.runs import Figures, Run, case_figures, figures, first_pages, read_corpus
from benchmarks.support import SHARED, print_figures
from stallwatch.config import Config, load_config
from stallwatch.detect import Detector
from stallwatch.detect.loops import score
from stallwatch.events import encode_event
from stallwatch.readers import ReadReport, read_files
from stallwatch.scan import find_alerts
from tests.support.commands import stallwatch
from tests.support.disguises import DISGUISES
from tests.support.held_out_disguises import HELD_OUT_DISGUISES

DISGUISED_SOURCES = ("alfworld", "intercode", "react", "tau2", "repair-study")
# With fewer, a source's share would be mostly chance. Its runs still count in the totals.
FEWEST_RUNAWAYS = 10


def scored(runs: Iterable[Run]) -> Figures:
    graded = [run for run in runs if run.verdict != "other"]
    return figures(graded, first_pages(graded, Detector()))


def by_source(runs: Iterable[Run]) -> dict[str, list[Run]]:
    sources = defaultdict(list)
    for run in runs:
        sources[run.source].append(run)
    return sources


def print_sources(title: str, sources: Mapping[str, Figures]) -> None:
    large = [each for each in sources.values() if each.runaways >= FEWEST_RUNAWAYS]
    caught, saved = mean(each.caught / each.runaways for each in large), mean(each.saved / each.turns for each in large)
    totals = {
        "all runs": Figures(*map(sum, zip(*sources.values(), strict=True))),
        f"mean of {len(large)} sources": f"caught {caught:.1%}, saved {saved:.1%}",
    }
    print_figures(title, {**sources, **totals})


def held_out(public: Path) -> None:
    sources = by_source(read_corpus(public / "held-out"))
    print_sources(
        "Sources that took no part in design or fitting", {key: scored(runs) for key, runs in sources.items()}
    )


def fitted(public: Path) -> None:
    folders = (SHARED / "corpus", SHARED / "corpus-recent", public / "fitting")
    cases = fit.shared_cases()
    results = {folder.name: scored(read_corpus(folder)) for folder in folders}
    print_figures("Runs that were fitted on", results | {"cases": case_figures(cases, first_pages(cases, Detector()))})


def left_out(public: Path) -> None:
    runs = fit.fitting_runs(public)
    sequences, results = fit.training_set(runs, fit.fitting_cases()), {}
    for source, own in by_source(runs).items():
        weight, keep = fit.fit([sequence for sequence in sequences if sequence.run.source != source]).T.tolist()
        with patch.multiple(score, _WEIGHT=weight, _KEEP=keep):
            results[source] = scored(own)
    print_sources("Each source under weights fitted without it", results)


def disguises(public: Path) -> None:
    runs = [run for run in read_corpus(SHARED / "corpus") if run.source in DISGUISED_SOURCES]
    plain = scored(runs)

    def kept(name: str) -> str:
        now = scored(run.in_disguise(name) for run in runs if run.verdict != "other")
        more = 100 * (now.interrupted - plain.interrupted) / plain.solved
        return f"{now.caught / plain.caught:.1%} of the catches, {more:+.2f} points interrupted"

    for title, names in {"Disguises": DISGUISES, "Held-out disguises": HELD_OUT_DISGUISES}.items():
        print_figures(title, {name: kept(name) for name in names})


def halts(public: Path) -> None:
    """Whole runs with their endings, so that baselines form. A spent budget is the user's own limit."""
    results = {}
    for folder in (SHARED / "corpus", public / "held-out"):
        solved = {run.session_id for run in read_corpus(folder) if run.verdict == "solved"}
        alerts = find_alerts(read_files(sorted(folder.glob("*.jsonl.gz")), ReadReport()), Config())
        halted = solved & {
            each.session_id for each in alerts if each.action != "notify" and each.kind != "budget_exhausted"
        }
        results[folder.name] = f"{len(halted) / len(solved):.2%} ({len(halted)} of {len(solved):,})"
    print_figures("Solved runs paused or stopped for any reason", results)


def calibrated(public: Path) -> None:
    """Game agents flail and still win. Every second run of a game is the history, and the others are scored."""
    results = {}
    for game, runs in by_source(read_corpus(public / "games")).items():
        history, unseen = {run.session_id for run in runs[::2]}, runs[1::2]
        events = read_files([public / "games" / f"{game}.jsonl.gz"], ReadReport())
        with TemporaryDirectory() as folder:
            file, out = Path(folder, "history.jsonl"), Path(folder, "calibrated.toml")
            file.write_bytes(b"\n".join(encode_event(event) for event in events if event.session_id in history))
            stallwatch("calibrate", file, "--false-pages", "2%", "--out", out)
            configs = {"default": Config(), "calibrated": load_config(out)}
        for name, config in configs.items():
            results[f"{game}, {name}"] = figures(unseen, first_pages(unseen, Detector(config.detection)))
    print_figures("The unseen half, before and after `calibrate --false-pages 2%`", results)


PARTS = {part.__name__.replace("_", "-"): part for part in (held_out, fitted, halts, disguises, calibrated, left_out)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("public", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.public)


if __name__ == "__main__":
    main()
