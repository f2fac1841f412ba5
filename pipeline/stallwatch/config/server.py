"""The `[server]` section."""

from stallwatch.config.section import Section


class ServerConfig(Section, frozen=True):
    """Where `serve` listens and who may call it."""

    host: str = "127.0.0.1"
    port: int = 8765
    # How people reach this server, for links in messages.
    public_url: str | None = None
