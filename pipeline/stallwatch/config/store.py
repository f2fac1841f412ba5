"""The `[store]` section."""

from stallwatch.config.section import Section


class StoreConfig(Section, frozen=True):
    """The data folder, and the ClickHouse server if there is one."""

    data: str = "stallwatch-data"
    clickhouse: str | None = None
