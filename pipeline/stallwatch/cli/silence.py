"""`stallwatch silence`: mute pages for a while."""

from typing import Any

import click
import msgspec

from stallwatch.cli.output import print_json, print_table, say
from stallwatch.cli.steering import KINDS, SEVERITIES, by_option, label_option, moment, note_option, with_server
from stallwatch.client import Client, segment
from stallwatch.config.alerting import as_tuple
from stallwatch.events.times import duration_seconds


def _read_span(_context: click.Context, _option: click.Parameter, text: str) -> float:
    if not (seconds := duration_seconds(text)):
        raise click.BadParameter(f"{text!r} is not a span like 30m, 2h or 1d")
    return seconds


@click.group()
def command() -> None:
    """Mute the messages of matching alerts, through a running `serve`. Sessions are still paused and stopped."""


@command.command()
@click.option("--for", "seconds", metavar="SPAN", required=True, callback=_read_span, help="How long: 30m, 2h, 1d.")
@click.option("--severity", type=SEVERITIES, metavar="P1|P2|P3", multiple=True)
@click.option("--kind", type=KINDS, metavar="KIND", multiple=True, help="Such as stuck_in_loop.")
@click.option("--task-type", metavar="GLOB", multiple=True)
@label_option
@click.option("--signature", metavar="TEXT", help="One loop, by the `signature` in its alerts' evidence.")
@click.option("--session", "session_id", metavar="ID")
@click.option("--all", "everything", is_flag=True, help="Mute every alert.")
@note_option()
@by_option
@with_server
def add(
    server: Client, as_json: bool, seconds: float, everything: bool, by: str, note: str | None, **match: Any
) -> None:
    """Mute the alerts that meet all the given conditions. An incident that is still open afterwards pages then."""
    match = {name: value for name, value in match.items() if value}
    if everything == bool(match):
        raise click.UsageError("give either a condition, such as --task-type, or --all")
    silence = server.post("/v1/silences", {"match": match, "seconds": seconds, "by": by, "note": note})
    if as_json:
        print_json(silence)
    else:
        say(f"Silence {silence['silence_id']} mutes {_describe(match)} until {moment(silence['expires_at'])} UTC.")


@command.command("list")
@with_server
def list_silences(server: Client, as_json: bool) -> None:
    """List the active silences."""
    reply = server.get("/v1/silences")
    if as_json:
        print_json(reply)
    elif not reply["silences"]:
        say("Nothing is silenced.")
    else:
        print_table(
            ("Silence", "Mutes", "Until (UTC)", "By", "Note"),
            (
                (one["silence_id"], _describe(one["match"]), moment(one["expires_at"]), one["by"], one["note"] or "")
                for one in reply["silences"]
            ),
        )


@command.command()
@click.argument("silence_id", metavar="ID")
@by_option
@with_server
def remove(server: Client, as_json: bool, silence_id: str, by: str) -> None:
    """End a silence now."""
    silence = server.request("DELETE", f"/v1/silences/{segment(silence_id)}", msgspec.json.encode({"by": by}))
    if as_json:
        print_json(silence)
    else:
        say(f"Removed silence {silence_id}.")


def _describe(match: dict[str, Any]) -> str:
    conditions = [(name, value) for name, value in match.items() if name != "labels"]
    conditions += match.get("labels", {}).items()
    return " ".join(f"{name}={'|'.join(as_tuple(value))}" for name, value in conditions if value) or "every alert"
