"""ISO weeks in a time zone."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo

from stallwatch.errors import InputError
from stallwatch.events.times import to_datetime

_WEEK = re.compile(r"(\d{4})-?W(\d{1,2})", re.IGNORECASE)
_YEARS = range(1971, 2299)


@dataclass(frozen=True)
class Week:
    """From midnight on Monday by the local clock, so one with a change of clocks is not 168 hours long."""

    monday: date
    zone: tzinfo

    @classmethod
    def containing(cls, moment: float, zone: tzinfo) -> "Week":
        return cls._of(to_datetime(moment).astimezone(zone).date(), zone)

    @classmethod
    def parse(cls, text: str, zone: tzinfo) -> "Week":
        """Read `2026-W47`, or any date in the week."""
        named = _WEEK.fullmatch(text.strip())
        try:
            day = date.fromisocalendar(int(named[1]), int(named[2]), 1) if named else date.fromisoformat(text.strip())
        except ValueError:
            if named and int(named[1]) in _YEARS:
                last = date(int(named[1]), 12, 28).isocalendar().week
                raise InputError(f"there is no week {text}: {named[1]} has weeks 1 to {last}") from None
            day = date.min
        if day.year not in _YEARS:
            raise InputError(f"{text[:60]!r} is not a week; write it like 2026-W47, or give a date in it")
        return cls._of(day, zone)

    @classmethod
    def _of(cls, day: date, zone: tzinfo) -> "Week":
        return cls(day - timedelta(days=day.weekday()), zone)

    def __str__(self) -> str:
        year, week, _ = self.monday.isocalendar()
        return f"{year}-W{week:02d}"

    def shifted(self, weeks: int) -> "Week":
        return Week(self.monday + timedelta(weeks=weeks), self.zone)

    @property
    def starts_at(self) -> datetime:
        return datetime.combine(self.monday, time(), self.zone)

    @property
    def start(self) -> float:
        return self.starts_at.timestamp()

    @property
    def end(self) -> float:
        return self.shifted(1).start
