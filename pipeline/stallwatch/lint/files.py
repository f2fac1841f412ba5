"""Linting files and folders."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

import msgspec

from stallwatch.errors import InputError
from stallwatch.lint.extract import extract_prompts, is_structured
from stallwatch.lint.rules import check_prompts
from stallwatch.lint.suppression import Suppressions, without_comments
from stallwatch.textfiles import read_text

# Several times the longest prompt that a model accepts in practice; larger files are data.
MAX_FILE_BYTES = 2 * 1024 * 1024

_TEXT_SUFFIXES = frozenset(
    {".txt", ".md", ".markdown", ".mdc", ".mdx", ".prompt", ".prompty", ".j2", ".jinja", ".jinja2"}
)
_OTHER_PEOPLES_FOLDERS = frozenset(
    {".git", ".hg", ".cache", ".mypy_cache", ".nox", ".tox", ".venv", "node_modules", "site-packages", "venv"}
)


class Finding(msgspec.Struct, frozen=True, order=True):
    path: str
    line: int
    rule: str
    message: str
    fix: str


def lint_text(source: str, path: str) -> list[Finding]:
    """Check a file's text. The suffix of `path` gives its format."""
    suffix = _suffix(Path(path))
    suppressions = Suppressions(source, path)
    prompts = extract_prompts(source if is_structured(suffix) else without_comments(source), suffix, path)
    return sorted(
        {
            Finding(path, hit.line, hit.rule.name, f'{hit.rule.problem}: "{hit.quote}"', hit.rule.fix)
            for hit in check_prompts(prompts)
            if not suppressions.cover(hit)
        }
    )


def lint_file(path: Path) -> list[Finding]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than {MAX_FILE_BYTES // 1024**2} MiB, the limit for a file of prompts")
    source = read_text(path)
    if "\0" in source:
        raise InputError(f"{path}: not a text file")
    return lint_text(source, str(path))


def prompt_files(paths: Sequence[Path], exclude: Sequence[str] = ()) -> list[Path]:
    """The named files, whatever their suffix, and the files of known formats in the named folders, each once."""
    found = (file for path in paths for file in (_walk(path) if path.is_dir() else [path]))
    return list(dict.fromkeys(file for file in found if not _is_excluded(file, exclude)))


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_refuse):
        folders[:] = sorted(set(folders) - _OTHER_PEOPLES_FOLDERS)
        for file in (Path(parent, name) for name in sorted(names)):
            if (_suffix(file) in _TEXT_SUFFIXES or is_structured(_suffix(file))) and file.is_file():
                yield file


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}")


def _is_excluded(file: Path, patterns: Sequence[str]) -> bool:
    names = [*file.parts, file.as_posix(), *(parent.as_posix() for parent in file.parents)]
    return any(fnmatch(name, pattern.rstrip("/")) for pattern in patterns for name in names)
