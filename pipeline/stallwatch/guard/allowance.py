"""One budget and what has been drawn on it: a session's, or a sub-agent's share."""

import math

import msgspec

from stallwatch.detect import SessionState
from stallwatch.events import Usage
from stallwatch.guard import notices
from stallwatch.guard.verdict import Verdict

_HELP_AT_SHARE = 0.5

# Costs are sums of floats: ten times 0.1 must reach 1.
_ROUNDING = 1e-9

# A forecast needs a few readings and a fair part of the budget behind it, and must miss clearly.
_FORECAST_READINGS = 4
_FORECAST_FROM_SHARE = 0.15
_FORECAST_SHORT_OF = 0.9

# With only these spent, the model can still be asked for its last words.
CALL_KINDS = ("tool_calls", "retries")


class Allowance(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The budget is `state.budget`."""

    state: SessionState
    # The kind of limit that was reached. It stays until a resume.
    spent: str | None = None
    # The number of calls that there will be once those under way have finished.
    admitted: int = 0
    # Its agent has had a turn since it was told to stop.
    had_last_word: bool = False
    asked_for_help: bool = False
    forecast_given: bool = False
    readings: int = 0
    progress: float = 0.0
    first_progress: float = 0.0
    first_usage: Usage | None = None

    def used(self, kind: str, now: float) -> float:
        return now - self.state.started_at if kind == "seconds" else float(getattr(self.state, kind))

    def limits(self) -> dict[str, float]:
        return self.state.budget.limits() if self.state.budget else {}

    def seconds_left(self, now: float) -> float:
        return self.limits().get("seconds", math.inf) - self.used("seconds", now)

    def check_limits(self, now: float, next_tool: str | None = None) -> Verdict | None:
        """A stop once any limit is reached. `next_tool` is a call about to be made."""
        limits = self.limits()
        if self.spent is None or self.spent in CALL_KINDS:
            reached = [kind for kind, limit in limits.items() if self._has_reached(kind, limit, now, next_tool)]
            self.spent = min(reached, key=CALL_KINDS.__contains__, default=self.spent)
        if self.spent is None:
            return None
        return Verdict("stop", notices.budget_spent(self.spent, limits[self.spent]), "budget")

    def has_room_for_call(self) -> bool:
        return max(self.state.tool_calls, self.admitted) < self.limits().get("tool_calls", math.inf)

    def admit_call(self) -> None:
        self.admitted = max(self.state.tool_calls, self.admitted) + 1

    def note_progress(self, progress: float) -> None:
        if self.first_usage is None:
            self.first_progress, self.first_usage = progress, self.state.usage()
        self.progress = progress
        self.readings += 1

    def take_warning(self, now: float) -> Verdict | None:
        """The call for help or the forecast, if one is due. Each is given once."""
        for kind, limit in self.limits().items():
            used = self.used(kind, now)
            if not self.asked_for_help and used and used + _ROUNDING >= limit * _HELP_AT_SHARE:
                self.asked_for_help = True
                return Verdict("ask_for_help", notices.half_spent(kind, used, limit), "budget")
            if not self.forecast_given and (expected := self._progress_at_limit(kind, limit)) < _FORECAST_SHORT_OF:
                self.forecast_given = True
                return Verdict("nudge", notices.forecast(kind, limit, self.progress, expected), "forecast")
        return None

    def _has_reached(self, kind: str, limit: float, now: float, next_tool: str | None) -> bool:
        used = self.used(kind, now)
        if kind == "retries" and used == limit:
            # The last retry may have worked, and a first failure is no retry.
            failing = self.state.last_failed_tool
            return failing is not None and (limit > 0 or next_tool == failing)
        if limit == 0 and not used:
            # No calls or no cost still leaves an agent free to answer.
            return kind == "turns" or (kind == "tool_calls" and next_tool is not None)
        return used + _ROUNDING >= limit

    def _progress_at_limit(self, kind: str, limit: float) -> float:
        if self.readings < _FORECAST_READINGS or kind == "retries":
            return 1.0
        used: float = getattr(self.state, kind)
        span: float = used - getattr(self.first_usage, kind)
        if span <= 0 or span < limit * _FORECAST_FROM_SHARE:
            return 1.0
        return self.progress + max(self.progress - self.first_progress, 0) / span * (limit - used)
