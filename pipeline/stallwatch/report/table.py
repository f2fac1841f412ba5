"""The table of task types, as the terminal and Markdown show it."""

from stallwatch.report import wording
from stallwatch.report.model import Comparison

TURNS = ("Task type", "Before", "Avg", "Median", "p90", "Change", "Interval")
SESSIONS = ("Task type", "Sessions", "Completed", "Loops", "Exhausted", "Escalated", "Note")
HEADERS = (*TURNS, *SESSIONS[1:])
NUMERIC = HEADERS[1:-1]


def cells(row: Comparison) -> dict[str, str]:
    now = row.current
    notes = [wording.STATUS_WORDS[row.status], "completions fell" if row.completions_fell else ""]
    values = [
        row.task_type,
        *map(wording.number, (row.previous_avg, row.current_avg, now.median_turns, now.p90_turns)),
        wording.change(row.change_percent),
        wording.interval(row),
        f"{now.sessions:,}",
        f"{now.completed:,}",
        wording.rate(now.loop_detection_trigger_rate_percent),
        wording.rate(now.budget_exhaustion_without_completion_rate_percent),
        wording.rate(now.escalation_to_human_rate_from_stuck_sessions_percent),
        ", ".join(filter(None, notes)),
    ]
    return dict(zip(HEADERS, values, strict=True))
