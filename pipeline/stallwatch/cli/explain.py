"""`stallwatch scan --explain`."""

from difflib import get_close_matches
from pathlib import Path

from stallwatch.cli.output import plain, print_json, print_table, say
from stallwatch.cli.reading import print_problems
from stallwatch.config import Config
from stallwatch.detect import StepEvidence, explain
from stallwatch.errors import InputError
from stallwatch.events import Event, ToolCall, Turn
from stallwatch.events.text import excerpt
from stallwatch.events.values import as_text
from stallwatch.readers import ReadReport, read_files
from stallwatch.scan import find_alerts

_IDS_TO_SUGGEST_FROM = 10_000
_BAR_CELLS = 6


def explain_session(
    session_id: str, files: list[Path], config: Config, report: ReadReport, *, format_name: str | None, as_json: bool
) -> None:
    events: list[Event] = []
    others: set[str] = set()
    for event in read_files(files, report, format=format_name, config=config):
        if event.session_id == session_id:
            events.append(event)
        elif len(others) < _IDS_TO_SUGGEST_FROM:
            others.add(event.session_id)
    print_problems(report)
    if not events:
        nearby = [known for known in others if session_id in known] or get_close_matches(session_id, others, n=1)
        raise InputError(
            f"no session {session_id!r} in the input" + (f"; did you mean {min(nearby)!r}?" if nearby else "")
        )
    steps = explain(events, config.detection)
    if as_json:
        for step in steps:
            print_json(step)
    else:
        _print_steps(events, steps)
        _print_verdict(events, steps, config)


def _print_steps(events: list[Event], steps: list[StepEvidence]) -> None:
    by_seq = {event.seq: event for event in reversed(events)}
    rows = []
    for step in steps:
        event = by_seq[step.seq]
        if isinstance(event, ToolCall) or (isinstance(event, Turn) and (event.text or step.score or step.paged)):
            reason = step.reason + (f" (see {step.repeat_of})" if step.repeat_of is not None else "")
            verdict = plain(f"P1: {reason}", "bold red") if step.paged else plain(reason)
            new = "" if step.novelty is None else f"{step.novelty:.0%}"
            rows.append((step.seq, _what(event), new, _bar(step.score) if step.reason else "", verdict))
    print_table(("Seq", "Step", "New", "Evidence", "Judged as"), rows, numeric=("Seq", "New"))


def _print_verdict(events: list[Event], steps: list[StepEvidence], config: Config) -> None:
    say()
    alerts = find_alerts(events, config)
    for alert in alerts:
        say(f"{alert.severity} {alert.kind} at {alert.seq}: {alert.summary}", "bold")
        if ignored := alert.evidence.get("ignored"):
            say(f"Ignored as volatile: {', '.join(ignored)}.")
    if not any(step.paged for step in steps):
        peak = max(steps, key=lambda step: step.score, default=None)
        closest = (
            f"the evidence peaked at {peak.score:.0%} of a page, at {peak.seq}"
            if peak and peak.score
            else "no step counted against it"
        )
        say(f"Not paged for a loop: {closest}.", "bold")


def _what(event: Turn | ToolCall) -> str:
    who = f"{event.agent}: " if event.agent else ""
    if isinstance(event, Turn):
        return f"{who}{event.role}: {excerpt(event.text or '(no text)', 80)}"
    args, result = ("?" if value is None else excerpt(as_text(value), 44) for value in (event.args, event.result))
    return f"{who}{event.tool} {args} → {result}"


def _bar(score: float) -> str:
    filled = round(min(score, 1) * _BAR_CELLS)
    return f"{'█' * filled}{'·' * (_BAR_CELLS - filled)} {score:.0%}"
