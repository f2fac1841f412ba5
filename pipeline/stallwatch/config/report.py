"""The `[report]` section."""

from datetime import UTC, tzinfo
from typing import Annotated

from msgspec import Meta

from stallwatch.config.section import Positive, Section


class ReportConfig(Section, frozen=True):
    """The weekly report and its P3 alerts."""

    # Where a week begins and ends.
    timezone: str = "UTC"
    regression_percent: Positive = 50.0
    # Completed sessions that each of the two weeks needs. One session has no spread to draw an interval from.
    min_sessions: Annotated[int, Meta(ge=2)] = 20

    def __post_init__(self) -> None:
        try:
            self.zone()
        except (KeyError, ValueError, OSError):
            raise ValueError(f"`timezone` must be a name such as Europe/Paris, not {self.timezone!r}") from None

    def zone(self) -> tzinfo:
        # UTC must work on a slim image that has no time zone files.
        if self.timezone == "UTC":
            return UTC
        from zoneinfo import ZoneInfo  # Slow to import, and every guard builds a config.

        return ZoneInfo(self.timezone)
