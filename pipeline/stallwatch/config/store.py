"""The `[store]` section."""

from typing import Annotated

from msgspec import Meta

from stallwatch.config.section import Section

# Twenty years. ClickHouse's TTL clock wraps round in 2106, which would expire rows at once.
Days = Annotated[int, Meta(ge=1, le=7300)]


class StoreConfig(Section, frozen=True):
    """The data folder, the ClickHouse server if there is one, and how long data is kept."""

    data: str = "stallwatch-data"
    clickhouse: str | None = None
    # Unset leaves the store's retention as it is, so that a command run without the config erases nothing.
    keep_events_days: Days | None = None
    keep_sessions_days: Days | None = None
