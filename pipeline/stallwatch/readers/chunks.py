"""A file's content as chunks of UTF-8, whatever its compression and encoding."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from stallwatch.errors import InputError
from stallwatch.readers.limits import EXPANSION_APPLIES_FROM_BYTES, MAX_EXPANSION

CHUNK_BYTES = 256 * 1024

GZIP_MAGIC = b"\x1f\x8b"
_OTHER_PACKING = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in through `zstd -dc`",
    b"\xfd7zXZ": "compressed with xz; pipe it in through `xz -dc`",
    b"BZh": "compressed with bzip2; pipe it in through `bzip2 -dc`",
    b"PK\x03\x04": "a zip archive; unpack it first",
}
_HEAD_BYTES = 8
_LONGEST_MAGIC = max(map(len, _OTHER_PACKING))


def utf8_chunks(stream: io.BufferedIOBase, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
    """`on_bytes` hears of each read from `stream`. Raises `InputError` for what cannot be unpacked."""
    chunks = _unpacked(_Metered(stream, on_bytes))
    head = b""
    while len(head) < _HEAD_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    encoding = json.detect_encoding(head)
    if encoding.startswith("utf-8"):
        yield from filter(None, chain([head.removeprefix(codecs.BOM_UTF8)], chunks))
    else:
        for text in codecs.iterdecode(chain([head], chunks), encoding, errors="replace"):
            yield text.encode()


class _Metered(io.RawIOBase):
    """Counts what is read, and returns what a pipe has without waiting for more."""

    def __init__(self, stream: io.BufferedIOBase, on_bytes: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_bytes = on_bytes
        self.head = self._unread = stream.read(_LONGEST_MAGIC)
        self.total = 0

    def read(self, size: int = CHUNK_BYTES, /) -> Any:
        data, self._unread = self._unread[:size], self._unread[size:]
        data = data or self._stream.read1(size)
        self.total += len(data)
        self._on_bytes(len(data))
        return data


def _unpacked(stream: _Metered) -> Iterator[bytes]:
    for magic, advice in _OTHER_PACKING.items():
        if stream.head.startswith(magic):
            raise InputError(f"the content is {advice}")
    return _gunzipped(stream) if stream.head.startswith(GZIP_MAGIC) else iter(stream.read, b"")


def _gunzipped(stream: _Metered) -> Iterator[bytes]:
    total = 0
    try:
        with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
            while chunk := unpacked.read1(CHUNK_BYTES):
                total += len(chunk)
                if total > max(EXPANSION_APPLIES_FROM_BYTES, stream.total * MAX_EXPANSION):
                    raise InputError(f"the gzip data expands past the limit of {MAX_EXPANSION} times its size")
                yield chunk
    except EOFError:
        raise CutOffError("the gzip data is cut off") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"the gzip data is damaged: {error}") from None


class CutOffError(InputError):
    """The content stops early, as when it is still being written. What came before is good."""
