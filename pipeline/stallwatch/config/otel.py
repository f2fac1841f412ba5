"""The `[otel]` section."""

from stallwatch.config.section import Section


class OtelConfig(Section, frozen=True):
    """How spans become events."""
