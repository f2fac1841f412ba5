"""Settings that name where a secret is kept."""

import os
from pathlib import Path

from stallwatch.config.section import Section
from stallwatch.errors import ConfigError, InputError
from stallwatch.textfiles import read_text


class SecretSource(Section, frozen=True):
    """`{ env = "NAME" }` or `{ file = "/run/secrets/name" }`."""

    env: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        if bool(self.env) == bool(self.file):
            raise ValueError("give either `env` or `file`")


Secret = str | SecretSource


def reveal(secret: Secret) -> str:
    """Read the secret as it is now, so that a rotated file needs no restart."""
    if isinstance(secret, str):
        return secret.strip()
    try:
        value = read_text(Path(secret.file).expanduser()) if secret.file else os.environ.get(secret.env or "", "")
    except InputError as error:
        raise ConfigError(str(error)) from None
    if not value.strip():
        raise ConfigError(f"{secret.file} is empty" if secret.file else f"the variable {secret.env} is not set")
    return value.strip()
