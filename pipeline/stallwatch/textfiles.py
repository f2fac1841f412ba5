"""Reading small text files (config, prompts) however an editor saved them."""

import json
from pathlib import Path

from stallwatch.errors import InputError


def read_text(path: Path) -> str:
    """Return the file's text with "\\n" line ends, from UTF-8, UTF-16 or UTF-32 with or without a mark."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not valid {error.encoding.upper()} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
