"""Reading small text files (config, prompts) however an editor saved them."""

import io
import json
from pathlib import Path

from stallwatch.errors import InputError

_GZIP_MARK = b"\x1f\x8b"
_MAX_UNPACKED_BYTES = 2 * 1024 * 1024


def read_text(path: Path) -> str:
    """Return the file's text with "\\n" line ends, from UTF-8, UTF-16 or UTF-32 with or without a mark, or gzip."""
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MARK):
            data = _unpacked(data, path)
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not valid {error.encoding.upper()} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unpacked(data: bytes, path: Path) -> bytes:
    import gzip
    import zlib

    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_UNPACKED_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path}: the gzip data is damaged or cut off") from None
    if len(data) > _MAX_UNPACKED_BYTES:
        raise InputError(f"{path}: larger than the limit of {_MAX_UNPACKED_BYTES // 1024**2} MiB when decompressed")
    return data
