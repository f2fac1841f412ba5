"""From an alert to an action and a person: policies, incidents, silences and the outbox."""

from stallwatch.alerting.records import (
    ConflictError,
    Control,
    Delivery,
    Health,
    HistoryEntry,
    Incident,
    Member,
    NotFoundError,
    Silence,
    SilenceMatch,
)
from stallwatch.alerting.router import Router

__all__ = [
    "ConflictError",
    "Control",
    "Delivery",
    "Health",
    "HistoryEntry",
    "Incident",
    "Member",
    "NotFoundError",
    "Router",
    "Silence",
    "SilenceMatch",
]
