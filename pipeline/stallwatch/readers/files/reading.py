"""Reads files as events, in one pass and in bounded memory."""

import heapq
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import tee
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, cast

from cachetools import LRUCache

from stallwatch.config import Config
from stallwatch.errors import InputError, StallwatchError
from stallwatch.events import DeadLetter, Event, SessionEnd
from stallwatch.events.limits import MAX_SEQ
from stallwatch.events.text import clip_text, excerpt
from stallwatch.events.values import as_text, parse_json, without_surrogates
from stallwatch.readers.files.paths import STDIN, group_files
from stallwatch.readers.files.splitter import Splitter
from stallwatch.readers.formats import reader_for, reader_named
from stallwatch.readers.formats.inspect import archive_chunks
from stallwatch.readers.reader import Reader, Source
from stallwatch.readers.report import ReadReport, Skipped
from stallwatch.readers.transcript import StreamReader
from stallwatch.textfiles import CutOffError, utf8_chunks

MAX_OPEN_SESSIONS = 1_000_000
# An ended session may be taken up again, and must not then start from 0.
_ENDED_REMEMBERED = 10_000
# Claude Code can write dozens of housekeeping lines before its first message.
RECORDS_TO_RECOGNISE = 200


class TooManySessionsError(StallwatchError):
    """Unlike an `InputError`, which costs one record, this ends the reading of a file."""


class Numbering:
    """Gives events without a `seq` their position in the session."""

    def __init__(self) -> None:
        self._open: dict[str, int] = {}
        self._ended: LRUCache[str, int] = LRUCache(_ENDED_REMEMBERED)

    def number(self, event: Event) -> Event:
        session_id = event.session_id
        highest = self._open.get(session_id)
        if highest is None:
            highest = self._admit(session_id)
        if event.seq is None:
            event.seq = min(highest + 1, MAX_SEQ)
        if event.seq > highest:
            self._open[session_id] = event.seq
        if type(event) is SessionEnd:
            self._ended[session_id] = self._open.pop(session_id)
        return event

    def _admit(self, session_id: str) -> int:
        if len(self._open) >= MAX_OPEN_SESSIONS:
            raise TooManySessionsError(
                f"more sessions are open at once than the limit of {MAX_OPEN_SESSIONS:,}; "
                "end each with a `session_end`, or read fewer files at a time"
            )
        highest = self._open[session_id] = self._ended.pop(session_id, -1)
        return highest


# What a reader runs into when a record has the right marks but another shape inside.
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError)
_EXCERPT_CHARS = 4096


def read_files(
    files: Iterable[Path],
    report: ReadReport,
    *,
    format: str | None = None,  # noqa: A002 (named after the flag)
    config: Config | None = None,
) -> Iterator[Event]:
    """Stream the events of these files, each with a `seq`. Whatever cannot be read goes to `report`."""
    forced = reader_named(format) if format else None
    numbering = Numbering()
    for group in group_files(files):
        by_format: dict[type[Reader], list[Part]] = {}
        for path in group:
            if found := open_part(path, forced, report):
                by_format.setdefault(found[0], []).append(found[1])
        for reader, parts in by_format.items():
            reading = Reading(reader, parts[0].path, report, config or Config(), numbering)
            yield from reading.read_to_end(parts)


class Part(NamedTuple):
    """A file's content, or the new lines of a growing file."""

    path: Path
    chunks: Iterable[bytes]
    first_order: float = 0.0
    first_line: int = 1


class Reading:
    """Runs one reader over the files of one group. A bad record becomes a dead letter, and reading goes on."""

    def __init__(
        self,
        reader: type[Reader],
        path: Path,
        report: ReadReport,
        config: Config,
        numbering: Numbering,
        *,
        growing: bool = False,
    ) -> None:
        self._report = report
        self._number = numbering.number
        self._source = Source(
            path, config, self._reject_here, growing=growing, warn=self._warn_here, unknown_spans=report.unknown_spans
        )
        self._splitter: Splitter[Any] | None = None
        self.reader = reader(self._source)

    def read_to_end(self, parts: list[Part]) -> Iterator[Event]:
        rejected_before, failed_before = self._report.dead_letter_count, len(self._report.failed)
        self._report.current_file = shown(parts[0].path)
        events = self._all_events(parts)
        if first := next(events, None):
            self._report.files_by_format[self.reader.name] += len(parts)
            yield first
            yield from events
        elif len(self._report.failed) == failed_before:
            rejected = self._report.dead_letter_count - rejected_before
            reason = "no record could be read" if rejected else "it holds no turns or tool calls"
            self._report.skipped.extend(
                Skipped(shown(part.path), f"read as {self.reader.name}, {reason}") for part in parts
            )

    def read(self, parts: list[Part]) -> Iterator[Event]:
        read, number, source = self.reader.read, self._number, self._source
        records = self._records(parts[0]) if len(parts) == 1 else self._interleaved(parts)
        passes_over_unknown_lines = isinstance(self.reader, StreamReader)
        try:
            for record, source.path, splitter in records:
                self._splitter, source.array = splitter, splitter.arrays_opened
                try:
                    if passes_over_unknown_lines:
                        self._refuse_other_format(record)
                    for event in read(record):
                        yield number(event)
                except (InputError, *_WRONG_SHAPE) as error:
                    self._reject_here(self._reason(error), _excerpt_of(record))
        except StallwatchError as error:
            self._report.failed.append(Skipped(shown(source.path), str(error)))

    def drain(self, *, at_end: bool) -> Iterator[Event]:
        self._splitter = None
        try:
            yield from map(self._number, self.reader.finish() if at_end else self.reader.flush())
        except (StallwatchError, *_WRONG_SHAPE) as error:
            self._report.failed.append(Skipped(shown(self._source.path), self._reason(error)))

    def _refuse_other_format(self, record: Any) -> None:
        """Readers skip lines that they do not know, which would hide a loop in lines of another format."""
        other = None if self.reader.recognises(record) else reader_for(record)
        if other and not other.generic and not issubclass(other, type(self.reader)):
            raise InputError(f"a record of the format {other.name}, in a file that is read as {self.reader.name}")

    def _all_events(self, parts: list[Part]) -> Iterator[Event]:
        yield from self.read(parts)
        yield from self.drain(at_end=True)

    def _records(self, part: Part) -> Iterator[tuple[Any, Path, Splitter[Any]]]:
        path = part.path

        def reject(reason: str, data: bytes) -> None:
            self._reject(f"{shown(path)}:{splitter.line}", reason, data.decode(errors="replace"))

        splitter: Splitter[Any] = Splitter(part.chunks, self.reader.decode, reject, part.first_line)
        self._splitter = splitter
        try:
            for record in splitter:
                yield record, path, splitter
        except CutOffError as error:
            self._report.warn(f"{shown(path)}: {error}")
        except InputError as error:
            self._report.failed.append(Skipped(shown(path), str(error)))

    def _interleaved(self, parts: list[Part]) -> Iterator[tuple[Any, Path, Splitter[Any]]]:
        def keyed(part: Part) -> Iterator[tuple[float, Any]]:
            # This marker keeps the file closed until its turn comes: a session can have thousands.
            yield part.first_order, None
            for item in self._records(part):
                yield self.reader.order(item[0]), item

        return filter(None, map(itemgetter(1), heapq.merge(*map(keyed, parts), key=itemgetter(0))))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, StallwatchError):
            return str(error)
        return f"not laid out as the format {self.reader.name} is ({type(error).__name__}: {excerpt(str(error))})"

    def _place(self) -> str:
        return shown(self._source.path) + (f":{self._splitter.line}" if self._splitter else "")

    def _warn_here(self, message: str) -> None:
        self._report.warn(f"{self._place()}: {message}")

    def _reject_here(self, reason: str, record: str = "") -> None:
        self._reject(self._place(), reason, record)

    def _reject(self, place: str, reason: str, record: str) -> None:
        self._report.reject(DeadLetter(place=place, reason=reason, record=record))


def shown(path: Path) -> str:
    return "(standard input)" if path == STDIN else str(without_surrogates(str(path)))


def open_part(path: Path, forced: type[Reader] | None, report: ReadReport) -> tuple[type[Reader], Part] | None:
    chunks = _file_chunks(path, report)
    # A file is opened again for the reading; a pipe cannot be, so its head is kept.
    is_file = path != STDIN and os.path.isfile(path)  # noqa: PTH113 (never raises)
    try:
        if forced:
            found = Recognised(forced, 0.0)
        else:
            head, chunks = (_file_chunks(path, ReadReport()), chunks) if is_file else tee(chunks)
            found = recognise(head)
    except InputError as error:
        is_unknown = isinstance(error, UnknownFormatError)
        (report.skipped if is_unknown else report.failed).append(Skipped(shown(path), str(error)))
        report.count_bytes(path.stat().st_size if is_file else 0)
        return None
    return found.reader, Part(path, chunks, found.first_order)


def _file_chunks(path: Path, report: ReadReport) -> Iterator[bytes]:
    try:
        if path.suffix == ".eval":
            yield from archive_chunks(path)
            report.count_bytes(path.stat().st_size)
            return
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as stream:
            yield from utf8_chunks(cast(io.BufferedIOBase, stream), report.count_bytes)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None


def _excerpt_of(record: Any) -> str:
    try:
        return clip_text(as_text(record), _EXCERPT_CHARS)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return ""


class Recognised(NamedTuple):
    reader: type[Reader]
    # The format's `order` of the record that showed it.
    first_order: float


class UnknownFormatError(InputError):
    """The content is of no known format."""


def recognise(chunks: Iterable[bytes]) -> Recognised:
    """Tell the format from the first records. Raises `UnknownFormatError` with the likeliest cause."""
    causes: list[str] = []

    def note(cause: str, data: bytes = b"") -> None:
        causes.append("it is not text; only gzip is unpacked" if b"\0" in data else f"line {splitter.line}: {cause}")
        if len(causes) >= RECORDS_TO_RECOGNISE:
            raise _GiveUp

    splitter = Splitter(chunks, parse_json, note)
    try:
        for record in splitter:
            if reader := reader_for(record):
                return Recognised(reader, reader.order(record))
            note(_describe(record))
    except _GiveUp:
        pass
    raise UnknownFormatError(f"not a known format ({causes[0]})" if causes else "it holds no records")


class _GiveUp(Exception):  # noqa: N818 (a signal, not an error)
    pass


def _describe(record: Any) -> str:
    if not isinstance(record, dict):
        return "an array of something other than messages"
    if "type" in record and "session_id" in record:
        return f"`type` is {excerpt(str(record['type']), 40)!r}, which is not a type of event"
    hint = "; an event needs `session_id` and `type`" if record.keys() & {"type", "session_id"} else ""
    return f"an object with the keys {excerpt(', '.join(record), 80) or '(none)'}{hint}"
