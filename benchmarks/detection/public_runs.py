"""Convert graded agent runs from public repositories into folders that `runs.read_corpus` reads.

    python -m benchmarks.detection.public_runs CLONES OUT [SOURCE or GROUP ...]

CLONES/OWNER/REPOSITORY is a clone, bare or not, of each repository in `SOURCES`. A source is written to OUT/GROUP as
NAME.jsonl.gz and NAME.labels.csv. Runs are sampled in the order of a hash of their path, so the output is always the
same. Where a source has no times they are made up, and the label `synthetic_time` says so.

Some commits are on no default branch. To fetch one, run `git fetch origin COMMIT` in the clone.
"""

import argparse
import csv
import gzip
import hashlib
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.detection import public_formats as formats
from benchmarks.detection.public_clones import Clone, Format, Graded
from stallwatch.events import Event, Outcome, SessionEnd, SessionStart, encode_event

# The most runs of each verdict that a source gives.
QUOTAS = {"solved": 150, "runaway": 120, "other": 10}
_MADE_UP_START = 1_793_500_000
_MADE_UP_SECONDS = 4


class Repository(NamedTuple):
    name: str
    commit: str
    licence: str


class Source(NamedTuple):
    name: str
    group: Literal["fitting", "held-out", "games"]
    repository: Repository
    folder: str
    # Searched for in the path of each file under `folder`.
    pattern: str
    format: Format
    quotas: Mapping[str, int] = QUOTAS


# A fork of ethz-spylab/agentdojo, whose runs these are.
AGENTDOJO = Repository("sequrity-ai/agentdojo", "7ee80b495601259176d0af7585cae17501fcc9a6", "MIT")
BALROG = Repository("balrog-ai/experiments", "989931c5f7acb66ace99d423a480fd537d74e749", "none stated")
COLOR_BROWSER = Repository("MadeAgents/browser-agent", "cbdadd8a5a87d29e0b9afcaef360e5934f5a5638", "Apache-2.0")
GAIA = Repository("aymeric-roucher/agent_reasoning_benchmark", "243e7dc618ad1f49d756a277702597c71928168d", "Apache-2.0")
# The licence was added after this commit, and the runs have since been removed.
INFINITY = Repository("web-arena-x/webarena-infinity", "f0b5288dc76a538d583ab42e8bee7db0bc179ccc", "MIT")
INTERCODE = Repository("princeton-nlp/intercode", "c3e46d827cfc9d4c704ec078f7abf9f41e3191d8", "MIT")
MLGYM = Repository("facebookresearch/MLGym", "9d40c1b5035202018cd7091fb4e83a9c68b377c0", "CC-BY-NC-4.0")
MOBILE_WORLD = Repository("Jinli4869/MobileWorld_fork", "9cb125b1b3e057b629381b90d6302c6fc48231d7", "Apache-2.0")
MULTI_SWE = Repository("multi-swe-bench/experiments", "89888f1604001fcd80b0799a37af42a1bfebfd8f", "none stated")
NYU_CTF = Repository("NYU-LLM-CTF/leaderboard_submissions", "dd5234783390c75b9f291efabf24612c05db69e5", "none stated")
OPERATORS = Repository("nottelabs/open-operator-evals", "50f8e472230cbcc9c4ff24e1e8ed5ae42683b238", "none stated")
SECRL = Repository("microsoft/SecRL", "d046e8ef602f10f91bb124f9f8e1a8ce39ab35a0", "MIT")
TERMINAL_BENCH = Repository(
    "laude-institute/terminal-bench-leaderboard", "7929ab67bfa58cbb9249c4128971421a747cad09", "none stated"
)

_SECRL_RUNS = r"/BaselineAgent_(4o-mini|gemini|gpt-4\.1|gpt-4o_c70|llama4|o[34]-mini|phi4).*_s25_trial1/agent_incident"
_EPISODES = r"/.*_run_\d+\.json$"
# For a source whose runs take up to a megabyte each.
_FEWER = {"solved": 50, "runaway": 20, "other": 2}

SOURCES = (
    Source("webarena", "fitting", COLOR_BROWSER, "trajectories/webarena", "summary_info", formats.browsergym),
    Source(
        "proxy-lite",
        "fitting",
        OPERATORS,
        "WebVoyager30/Convergence",
        r"\.json$",
        partial(formats.webvoyager, "proxy-lite"),
    ),
    Source("enigma", "fitting", NYU_CTF, "transcripts", r"/enigma_.*\.traj$", formats.enigma),
    Source("secrl", "fitting", SECRL, "secgym/final_results", _SECRL_RUNS, formats.secrl),
    Source("swe-java", "fitting", MULTI_SWE, "evaluation/java/verified", r"\.traj$", formats.swe_bench),
    Source("webarena-infinity", "fitting", INFINITY, "apps", r"/history\.json$", formats.webarena_infinity),
    Source(
        "webchorearena",
        "fitting",
        COLOR_BROWSER,
        "trajectories/webchorearena",
        "summary_info",
        formats.browsergym,
        _FEWER,
    ),
    Source(
        "browser-use",
        "held-out",
        OPERATORS,
        "WebVoyager30/BrowserUse",
        r"\.json$",
        partial(formats.webvoyager, "browser-use"),
    ),
    Source("notte", "held-out", OPERATORS, "WebVoyager30/Notte", r"\.json$", partial(formats.webvoyager, "notte")),
    Source(
        "textworld", "held-out", BALROG, "submissions/LLM", "/textworld" + _EPISODES, partial(formats.balrog, (80,))
    ),
    Source("babaisai", "games", BALROG, "submissions/LLM", "/babaisai" + _EPISODES, partial(formats.balrog, (100,))),
    Source("nyu-ctf", "held-out", NYU_CTF, "transcripts", "/baseline_gpt.*/conversation", formats.nyu_ctf),
    Source("terminal-bench", "held-out", TERMINAL_BENCH, "results", "openhands.*/agent-logs/", formats.terminal_bench),
    Source("gaia", "held-out", GAIA, "output_gaia", r"-may_.*\.jsonl$", formats.gaia),
    Source("mobile-world", "fitting", MOBILE_WORLD, "site/trajs", r"\.json\.gz$", formats.mobile_world),
    Source("agentdojo", "held-out", AGENTDOJO, "runs", r"/user_task_\d+/none/none\.json$", formats.agentdojo),
    Source("mlgym", "fitting", MLGYM, "trajectories", r"\.traj$", formats.mlgym),
    Source("intercode-ctf", "held-out", INTERCODE, "data/results/ctf", "multiturn", formats.intercode),
    Source("minihack", "held-out", BALROG, "submissions/LLM", "/minihack" + _EPISODES, partial(formats.balrog, (100,))),
    Source("babyai", "games", BALROG, "submissions/LLM", "/babyai" + _EPISODES, partial(formats.balrog, (64, 128))),
)


def convert(source: Source, clones: Path, out: Path) -> Counter[str]:
    """Write one source, and count its runs by verdict."""
    clone = Clone(clones / source.repository.name, source.repository.commit, source.folder)
    sampled = list(_sample(source, source.format(clone, clone.find(source.pattern))))
    folder = out / source.group
    folder.mkdir(parents=True, exist_ok=True)
    lines = b"".join(encode_event(event) + b"\n" for _, events in sampled for event in events)
    (folder / f"{source.name}.jsonl.gz").write_bytes(gzip.compress(lines, compresslevel=3, mtime=0))
    with (folder / f"{source.name}.labels.csv").open("w", encoding="utf-8", newline="") as file:
        labels = csv.writer(file)
        labels.writerow(["session_id", "source", "solved", "hit_limit", "path"])
        for run, events in sampled:
            labels.writerow([events[0].session_id, source.name, int(run.solved), int(run.hit_limit), run.path])
    return Counter(_verdict(run) for run, _ in sampled)


def _sample(source: Source, runs: Iterable[Graded]) -> Iterator[tuple[Graded, list[Event]]]:
    by_id = {hashlib.sha256(f"{source.name}/{run.path}".encode()).hexdigest()[:12]: run for run in runs}
    room = dict(source.quotas)
    for session_id, run in sorted(by_id.items()):
        if room[_verdict(run)] and (events := _session(source.name, session_id, run)):
            room[_verdict(run)] -= 1
            yield run, events


def _verdict(run: Graded) -> str:
    return "solved" if run.solved else "runaway" if run.hit_limit else "other"


def _session(source: str, session_id: str, run: Graded) -> list[Event]:
    """The run's events between a start and an end of our own, or none if it has none."""
    steps = [event for event in run.events() if not isinstance(event, SessionStart | SessionEnd)]
    if not steps:
        return []
    timed = all(event.ts for event in steps)
    labels = {} if timed else {"synthetic_time": "true"}
    outcome: Outcome = "budget_exhausted" if run.hit_limit else "completed"
    events: list[Event] = [
        SessionStart(session_id=session_id, ts=steps[0].ts, task_type=source, labels=labels),
        *steps,
        SessionEnd(session_id=session_id, ts=steps[-1].ts, outcome=outcome),
    ]
    # Spread over a day. If all began at once, the first baselines would hold only the shortest runs.
    start = _MADE_UP_START + int(session_id, 16) % 86_400
    for seq, event in enumerate(events):
        event.session_id, event.seq = session_id, seq
        if not timed:
            event.ts = start + seq * _MADE_UP_SECONDS
    return events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("only", nargs="*", help="names of sources or groups; by default, all")
    args = parser.parse_args()
    if unknown := set(args.only) - {name for source in SOURCES for name in (source.name, source.group)}:
        parser.error(f"no such source or group: {', '.join(sorted(unknown))}")
    for source in SOURCES:
        if not args.only or {source.name, source.group} & set(args.only):
            try:
                counts = convert(source, args.clones, args.out)
            except subprocess.CalledProcessError as error:
                name, commit, _ = source.repository
                parser.error(f"cannot read {name} at {commit}: {error.stderr.decode().strip()}")
            print(f"{source.group}/{source.name}:", ", ".join(f"{counts[name]} {name}" for name in QUOTAS), flush=True)


if __name__ == "__main__":
    main()
