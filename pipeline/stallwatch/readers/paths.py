"""Which files to read, and which of them belong together."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

STDIN = Path("-")

_NEVER_TRANSCRIPTS = frozenset({".git", ".venv", "node_modules", "__pycache__"})
_NUMBER = re.compile(r"([0-9]+)")
_OPENHANDS_EVENT = re.compile(r"(?:event-[0-9]+-.+|[0-9]+)\.json(?:\.gz)?", re.IGNORECASE)
_SESSION_ID = re.compile(rb'"sessionId":\s*"([\w-]+)"')
_HEAD_BYTES = 4096


def find_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file once, with folders searched to any depth. A missing path is kept, for the reading to report."""
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        for file in _walk(path) if path != STDIN and os.path.isdir(path) else [path]:  # noqa: PTH112 (never raises)
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def group_files(files: Iterable[Path]) -> list[list[Path]]:
    """Put together the files of one session: Claude Code's sub-agents, and OpenHands' file for each event."""
    groups: dict[Path, list[Path]] = {}
    for file in files:
        groups.setdefault(_session_path(file), []).append(file)
    return [sorted(group, key=_reading_order) for group in groups.values()]


def _walk(folder: Path) -> Iterator[Path]:
    unreadable: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=unreadable.append):
        # OpenHands keeps a second copy of its events in `event_cache`.
        unwanted = _NEVER_TRANSCRIPTS | ({"event_cache"} if "events" in folders else set())
        folders[:] = sorted(set(folders) - unwanted, key=_natural)
        files = (Path(parent, name) for name in sorted(names, key=_natural))
        yield from filter(os.path.isfile, files)
    yield from (Path(error.filename) for error in unreadable)


def _session_path(file: Path) -> Path:
    if file.parent.name == "events" and _OPENHANDS_EVENT.fullmatch(file.name):
        return file.parent
    if file.name == "base_state.json":
        return file.with_name("events")
    if not (file.name.startswith("agent-") and file.suffix == ".jsonl"):
        return file
    for folder in file.parents:
        if folder.name == "subagents" and folder.parent.name:
            return folder.parent.with_name(f"{folder.parent.name}.jsonl")
    return _parent_beside(file)


def _parent_beside(file: Path) -> Path:
    """Claude Code 2.0 kept sub-agents beside their session, which only their content names."""
    try:
        with file.open("rb") as stream:
            found = _SESSION_ID.search(stream.read(_HEAD_BYTES))
    except OSError:
        return file
    return file.with_name(f"{found[1].decode()}.jsonl") if found else file


def _reading_order(file: Path) -> tuple[bool, bool, list[str | int]]:
    """A session before its sub-agents, and the saved state before the events."""
    return file.name != "base_state.json", file.name.startswith("agent-"), _natural(file.name)


def _natural(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))]
