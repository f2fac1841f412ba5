"""Builds the config from a TOML file, `STALLWATCH_*` variables and flags, in rising priority."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from stallwatch.config.keys import check_keys, respell_choices
from stallwatch.config.root import Config
from stallwatch.errors import ConfigError, InputError
from stallwatch.textfiles import read_text

DEFAULT_FILE = Path("stallwatch.toml")

_PREFIX = "STALLWATCH_"
_SHORT_VARIABLES = {
    "DATA": "store.data",
    "CLICKHOUSE": "store.clickhouse",
    "KAFKA": "kafka.servers",
    "PORT": "server.port",
}
_PATH_IN_MESSAGE = re.compile(r"(.*) - at `\$\.([^`]*)`", re.DOTALL)


def load_config(path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Load `path`, or `$STALLWATCH_CONFIG`, or `stallwatch.toml` if there is one.

    `overrides` maps dotted keys, such as `store.data`, to values; None is skipped.
    """
    file, settings = read_settings(path)
    sources = [str(file)] if settings else []
    settings = respell_choices(settings, Config)
    check_keys(settings, Config, str(file))
    for variable, key, value in _from_environment():
        check_keys(_merge({}, key, value), Config, variable)
        settings = respell_choices(_merge(settings, key, value), Config)
        sources.append(variable)
    for key, value in (overrides or {}).items():
        if value is not None:
            _merge(settings, key, value)
    try:
        return msgspec.convert(settings, Config, strict=False)
    except msgspec.ValidationError as error:
        found = _PATH_IN_MESSAGE.fullmatch(str(error))
        problem = f"`{found[2]}`: {found[1]}" if found else str(error)
        raise ConfigError(f"{' or '.join(sources) or 'options'}: {problem}") from None


def read_settings(path: str | os.PathLike[str] | None) -> tuple[Path, dict[str, Any]]:
    """The config file and what it says. Only the default file may be absent."""
    named = path or os.environ.get(f"{_PREFIX}CONFIG")
    file = Path(named) if named else DEFAULT_FILE
    return file, _read_toml(file) if named or file.is_file() else {}


def _read_toml(file: Path) -> dict[str, Any]:
    import tomllib  # Here, because a guard reads no file and should import quickly.

    try:
        return tomllib.loads(read_text(file))
    except InputError as error:
        raise ConfigError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from None


def _from_environment() -> list[tuple[str, str, Any]]:
    """`STALLWATCH_SECTION__KEY` sets `section.key`. Other names with our prefix may be users' secrets."""
    found = []
    for variable, value in sorted(os.environ.items()):
        name = variable.removeprefix(_PREFIX)
        if name != variable and value and (name in _SHORT_VARIABLES or "__" in name):
            key = _SHORT_VARIABLES.get(name) or name.lower().replace("__", ".")
            found.append((variable, key, _list_or_text(value)))
    return found


def _list_or_text(value: str) -> Any:
    import tomllib

    try:
        return tomllib.loads(f"value = {value}")["value"] if value.startswith("[") else value
    except tomllib.TOMLDecodeError:
        return value  # An IPv6 address starts with a bracket too.


def _merge(settings: dict[str, Any], dotted_key: str, value: Any) -> dict[str, Any]:
    *tables, key = dotted_key.split(".")
    table = settings
    for name in tables:
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise ConfigError(f"`{name}` must be a table, such as [{name}]")
    table[key] = value
    return settings
