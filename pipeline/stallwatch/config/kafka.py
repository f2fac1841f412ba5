"""The `[kafka]` section."""

from stallwatch.config.section import Section


class KafkaConfig(Section, frozen=True):
    """The broker and our topics."""

    servers: str | None = None
    topic_prefix: str = "stallwatch"
