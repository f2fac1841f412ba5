"""Judged sessions wait on disk for the second pass, so memory holds only those that are open."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import field

from stallwatch.detect import SessionState
from stallwatch.events import Alert, Usage

# seq, then what `SessionState` needs for its lengths and usage at that event.
POINT = struct.Struct("<QdQQQQd")
_LENGTH = struct.Struct("<I")


class Judged(msgspec.Struct, array_like=True):
    """A session after the first pass, which finds all but what depends on other sessions."""

    state: SessionState
    alerts: list[Alert] = field(default_factory=list)
    timeline: bytearray = field(default_factory=bytearray)
    usage_at_page: Usage | None = None
    # The highest evidence that the session reached against each setting, where 1 pages.
    peaks: dict[str, float] = field(default_factory=dict)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Judged).decode


def write_session(spool: BinaryIO, session: Judged) -> None:
    data = _encode(session)
    spool.write(_LENGTH.pack(len(data)) + data)


def read_sessions(path: Path) -> Iterator[Judged]:
    with path.open("rb") as spool:
        while header := spool.read(_LENGTH.size):
            yield _decode(spool.read(*_LENGTH.unpack(header)))
