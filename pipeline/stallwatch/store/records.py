"""Records that only the store keeps."""

from typing import Literal, NamedTuple

import msgspec

from stallwatch.events import Event, Replay


class Received(NamedTuple):
    """An event with all else that detection was told of it, so that it can be told again after a crash."""

    event: Event
    arrived_at: float
    replay: Replay | None = None


class Escalation(msgspec.Struct, frozen=True, kw_only=True):
    """A session's alert reached someone: a destination accepted it, or a person acknowledged it."""

    alert_id: str
    session_id: str
    how: Literal["accepted", "acknowledged"]
    # The destination's or the person's name; never a URL, which may hold a secret.
    recipient: str
    ts: float


class MetricPoint(msgspec.Struct, frozen=True, kw_only=True):
    """One metric as the alert rules saw it. `task_type` is empty for the fleet; `sample` is the divisor."""

    ts: float
    name: str
    task_type: str = ""
    value: float | None
    sample: int
