"""What must hold for any input whatever. The property tests and the fuzzer share it."""

import io
from pathlib import Path

from stallwatch.config import Config
from stallwatch.errors import InputError
from stallwatch.events import decode_event, encode_event
from stallwatch.readers import ReadReport
from stallwatch.readers.files.reading import Numbering, Part, Reading, recognise
from stallwatch.textfiles import utf8_chunks

ODD_VALUES = [
    None,
    "",
    "x",
    "7",
    -1,
    0,
    1.5,
    1e300,
    10**30,
    True,
    [],
    {},
    [None],
    [[]],
    [{}],
    {"a": {}},
    "{",
    "y" * 600,
]


def check_reading(content):
    """Nothing crashes, every event is valid, and no reader is surprised by a record's shape."""
    try:
        reader = recognise(utf8_chunks(io.BytesIO(content))).reader
    except InputError:
        return
    report, path = ReadReport(), Path("input")
    reading = Reading(reader, path, report, Config(), Numbering())
    for event in reading.read_to_end([Part(path, utf8_chunks(io.BytesIO(content)))]):
        assert event.seq is not None
        assert decode_event(encode_event(event)).seq == event.seq
    for reason in [letter.reason for letter in report.dead_letters] + [reason for _, reason in report.failed]:
        assert "not laid out" not in reason, reason


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]
