"""What the commands that steer a running `serve` share."""

import functools
import getpass
from collections.abc import Callable
from typing import Any, get_args

import click

from stallwatch.cli.options import Command, json_option, with_config
from stallwatch.cli.stored import parse_labels
from stallwatch.client import require_server
from stallwatch.config import Config
from stallwatch.events import AlertKind, Severity
from stallwatch.events.times import to_datetime

SEVERITIES = click.Choice(get_args(Severity), case_sensitive=False)
KINDS = click.Choice(get_args(AlertKind))

label_option = click.option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda _context, _option, pairs: parse_labels(pairs),
    help="A session's label; may be repeated.",
)


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "operator"


by_option = click.option("--by", metavar="NAME", default=_user_name, help="Who decides [default: your user name].")


def note_option(purpose: str = "Why, for the record.") -> Callable[[Command], Command]:
    return click.option("--note", metavar="TEXT", help=purpose)


def with_server(command: Command) -> Command:
    """Add the options that find `serve`, and `--json`. Hand the command a client as `server`."""

    @with_config("data", "port")
    @click.option("--url", metavar="URL", help="The address of `serve` [default: the one that holds the data folder].")
    @json_option
    @functools.wraps(command)
    def run(config: Config, url: str | None, **options: Any) -> None:
        command(server=require_server(config, url), **options)

    return run


def moment(seconds: float) -> str:
    return f"{to_datetime(seconds):%Y-%m-%d %H:%M:%S}"
