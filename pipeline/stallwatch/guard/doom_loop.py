"""Loop detection for callers that know only the names of the tools called."""

from collections import deque

from stallwatch.errors import ConfigError
from stallwatch.guard import notices

MAX_PERIOD = 10
_MIN_KEPT = 100


class DoomLoopDetector:
    """Finds one tool, or a cycle of up to ten, repeated `threshold` times at the end of the sequence.

    Names alone cannot tell a loop from batch work, so use this to warn a model and not to stop it.
    """

    def __init__(self, threshold: int = 3) -> None:
        if not isinstance(threshold, int) or threshold < 2:
            raise ConfigError(f"`threshold` is a whole number of 2 or more, not {threshold!r}")
        self.threshold = threshold
        self._names: deque[str] = deque(maxlen=max(_MIN_KEPT, threshold * MAX_PERIOD))
        # For each period, how many of the latest names equal the name one period before them.
        self._matches = dict.fromkeys(range(1, MAX_PERIOD + 1), 0)

    def track(self, name: str) -> None:
        for period, matches in self._matches.items():
            repeats = len(self._names) >= period and self._names[-period] == name
            self._matches[period] = matches + 1 if repeats else 0
        self._names.append(name)

    @property
    def doom_loop(self) -> bool:
        return self._period() is not None

    @property
    def warning_message(self) -> str | None:
        """What to tell the model, or None when there is no loop."""
        if (period := self._period()) is None:
            return None
        repetition = notices.repetition(self.sequence[-period:], self._repeats(period))
        return notices.notice(f"{repetition} in a row, which looks like a loop. {notices.ANOTHER_APPROACH}")

    @property
    def sequence(self) -> list[str]:
        """The latest names, oldest first: at least the last 100."""
        return list(self._names)

    def reset(self) -> None:
        self._names.clear()
        self._matches = dict.fromkeys(self._matches, 0)

    def _repeats(self, period: int) -> int:
        return self._matches[period] // period + 1

    def _period(self) -> int | None:
        return next((period for period in self._matches if self._repeats(period) >= self.threshold), None)
