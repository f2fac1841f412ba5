"""Which sessions or alerts a question is about."""

from typing import Any

import msgspec

from stallwatch.events.limits import MAX_EPOCH_SECONDS


class Filter(msgspec.Struct, frozen=True, kw_only=True):
    """From `since` up to but not including `until`, in epoch seconds. Every label must match."""

    since: float | None = None
    until: float | None = None
    task_type: str | None = None
    labels: dict[str, str] = {}

    def where(self, time_column: str = "started_at") -> tuple[str, dict[str, Any]]:
        """An SQL condition and its parameters, for the `sessions` view or (with `ts`) the `alerts` view."""
        conditions = []
        params: dict[str, Any] = {}
        for name, comparison, seconds in (("since", ">=", self.since), ("until", "<", self.until)):
            if seconds is not None:
                conditions.append(f"{time_column} {comparison} fromUnixTimestamp64Milli({{filter_{name}:Int64}})")
                params[f"filter_{name}"] = milliseconds(seconds)
        if self.task_type is not None:
            conditions.append("task_type = {filter_task_type:String}")
            params["filter_task_type"] = self.task_type
        for index, (label, value) in enumerate(self.labels.items()):
            conditions.append(f"labels[{{filter_label_{index}:String}}] = {{filter_value_{index}:String}}")
            params |= {f"filter_label_{index}": label, f"filter_value_{index}": value}
        return " AND ".join(conditions) or "1", params


def milliseconds(seconds: float) -> int:
    """A time as `DateTime64(3)` holds it."""
    return round(min(max(seconds, 0), MAX_EPOCH_SECONDS) * 1000)
