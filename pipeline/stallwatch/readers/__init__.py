"""Reads the files that people already have as events. `docs/formats.md` shows how to add a format."""

from stallwatch.readers.body import read_body
from stallwatch.readers.files import read_files
from stallwatch.readers.following import follow
from stallwatch.readers.paths import find_files, group_files
from stallwatch.readers.reader import Reader, Source
from stallwatch.readers.report import ReadReport

__all__ = ["ReadReport", "Reader", "Source", "find_files", "follow", "group_files", "read_body", "read_files"]
