"""The `[metrics]` section."""

from stallwatch.config.section import Section


class MetricsConfig(Section, frozen=True):
    """The fleet metrics' alert rules and the weekly report."""
