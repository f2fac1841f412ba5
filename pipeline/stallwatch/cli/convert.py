"""`stallwatch convert`."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import click
import msgspec

from stallwatch.cli.options import with_config
from stallwatch.cli.output import print_json
from stallwatch.cli.reading import exit_if_unread, format_option, paths_argument, print_problems
from stallwatch.config import Config
from stallwatch.events import Event
from stallwatch.events.times import to_datetime
from stallwatch.readers import ReadReport, find_files, read_files

_EVENTS_REMEMBERED = 20_000


@click.command("convert")
@paths_argument
@format_option
@click.option("--json", is_flag=True, expose_value=False, help="Accepted for uniformity: the output is always JSON.")
@with_config()
def command(config: Config, paths: tuple[str, ...], format_name: str | None) -> None:
    """Print files, folders or - (standard input) in any supported format as events, one per line."""
    report = ReadReport()
    for event in _without_copies(read_files(find_files(paths), report, format=format_name, config=config)):
        print_json(_readable(event))
    print_problems(report)
    exit_if_unread(report, paths)


def _without_copies(events: Iterable[Event]) -> Iterator[Event]:
    """Drop a stretch that was written twice. A copy from further back is printed, and detection ignores it."""
    seen: set[tuple[str, int | None]] = set()
    oldest_first: deque[tuple[str, int | None]] = deque()
    for event in events:
        if (key := (event.session_id, event.seq)) not in seen:
            seen.add(key)
            oldest_first.append(key)
            if len(seen) > _EVENTS_REMEMBERED:
                seen.remove(oldest_first.popleft())
            yield event


def _readable(event: Event) -> dict[str, Any]:
    fields = msgspec.to_builtins(event)
    if event.ts is not None:
        fields["ts"] = to_datetime(event.ts).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {name: fields.pop(name) for name in ("session_id", "seq", "ts", "type") if name in fields} | fields
