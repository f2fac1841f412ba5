"""What a set of thresholds would have done to a history."""

from collections.abc import Iterable
from dataclasses import dataclass

from stallwatch.events import Usage
from stallwatch.scan.spool import Judged


@dataclass
class Effect:
    """A session is paged by a loop or a length anomaly. Savings count only sessions that did not complete."""

    completed: int = 0
    completed_paged: int = 0
    others: int = 0
    others_paged: int = 0
    turns_saved: int = 0
    cost_saved_usd: float = 0.0


def measure_effect(sessions: Iterable[Judged]) -> Effect:
    effect = Effect()
    for session in sessions:
        state, paged_at = session.state, _usage_at_first_page(session)
        if state.outcome == "completed":
            effect.completed += 1
            effect.completed_paged += paged_at is not None
            continue
        effect.others += 1
        if paged_at is not None:
            effect.others_paged += 1
            effect.turns_saved += state.turns - paged_at.turns
            effect.cost_saved_usd = round(effect.cost_saved_usd + state.cost_usd - paged_at.cost_usd, 6)
    return effect


def _usage_at_first_page(session: Judged) -> Usage | None:
    for alert in session.alerts:
        if alert.kind == "stuck_in_loop":
            return session.usage_at_page
        if alert.kind == "turn_count_anomaly":
            return Usage(**alert.evidence["usage"])
    return None
