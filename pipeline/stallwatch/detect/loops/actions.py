"""What a call asks for, in a form that ignores how it was spelled, and how two such requests differ."""

import re
from enum import Enum
from itertools import groupby
from typing import Any

from rapidfuzz import fuzz
from rapidfuzz.distance import Prefix

from stallwatch.detect.loops.unknown import is_cut_short, is_unknown
from stallwatch.detect.loops.wording import FILLER
from stallwatch.events.values import as_text, parse_if_json

_NONCES = re.compile(r"_+\w?|.*nonce|cache_?bust\w*|(?:request|trace|correlation)_?id|attempt|retry(?:_?count)?", re.I)
_SECRETS = re.compile(r"key|token|secret|passw|auth|credential", re.IGNORECASE)
_COMMAND_KEYS = frozenset({"command", "cmd"})
_COMMENTARY_KEYS = frozenset({"description", "explanation", "justification", "reason", "thought"})
_NOTE_KEYS = frozenset({"thought", "thoughts", "thinking", "reasoning", "reflection", "todos", "todo", "plan"})
_TRAILING_COMMENT = re.compile(r" #[^'\"]*$")
_TOKEN = re.compile(r"\w[\w./@:-]*\w|\w")
_PROSE = re.compile(r"(?:[^\W\d_]+[,.:;!?']*[a-z]{0,2} ){5}")
_CODE = re.compile(r"[=|>{}\\$`]| -\w")
_ATTEMPT = re.compile(r"\b(?:attempt|try|retry)[ =#:]{0,3}\d+")
_MAX_DEPTH = 8
_MAX_FILLED_WORDS = 5

GIST_CHARS = 240


class _UnknownError(Exception):
    """Part of the arguments was redacted or cut off."""


class Change(Enum):
    """How a call differs from the closest recent one."""

    RESPELLED = "the same words, in another case, order or punctuation"
    REWORDED = "the same request in other words or with other options"
    RETARGETED = "the same request about something else"
    UNRELATED = "another request"


def canonical_args(args: Any, ignored: tuple[str, ...] = ()) -> str | None:
    """One line per argument, without key order, spacing, nonces or commentary. None if they are not known."""
    if args is None:
        return None
    try:
        if not isinstance(args, dict):
            return _canonical(args, "", 0)
        if len(args) > 1:
            runs_command = not _COMMAND_KEYS.isdisjoint(args)
            keys = [
                key
                for key in sorted(args)
                if not (_NONCES.fullmatch(key) or (runs_command and key in _COMMENTARY_KEYS))
            ]
        else:
            keys = list(args)
        return "\n".join([f"{key}={_canonical(args[key], key, 0)}" for key in keys if key not in ignored])
    except _UnknownError:
        return None


def _canonical(value: Any, key: str, depth: int) -> str:
    if isinstance(value, str):
        parsed = parse_if_json(value) if depth < _MAX_DEPTH else value
        if parsed is value:
            return _canonical_text(value, key)
        value = parsed
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return "{" + ", ".join(f"{name}={_canonical(value[name], name, depth + 1)}" for name in sorted(value)) + "}"
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return "[" + ", ".join(_canonical(item, key, depth + 1) for item in value) + "]"
    return as_text(value)


def _canonical_text(text: str, key: str) -> str:
    if (is_unknown(text) or is_cut_short(text)) and not _SECRETS.search(key):
        raise _UnknownError
    if "\n" in text:
        # In code, indentation can be the whole point of an edit.
        return text.strip().replace("\n", "\r")
    text = " ".join(text.split())
    return _TRAILING_COMMENT.sub("", text) if key in _COMMAND_KEYS and " #" in text else text


def gist_of(action: str) -> str:
    """The bounded part of an action that is kept for fuzzy comparison."""
    half = GIST_CHARS // 2
    return action if len(action) <= GIST_CHARS else f"{action[:half]} … {action[-half:]}"


def values_of(action: str) -> list[str]:
    return [line.partition("=")[2] or line for line in action.split("\n")]


def is_note(args: Any, action: str, is_acknowledged: bool) -> bool:
    """Whether a call only writes down thoughts or a to-do list, judged by its arguments and never by its name."""
    if isinstance(args, dict) and not _NOTE_KEYS.isdisjoint(args):
        return True
    text = action.partition("=")[2][:400]
    return is_acknowledged and "\n" not in action and not _CODE.search(text) and bool(_PROSE.search(text))


def compare(gist: str, earlier: str, similarity: float) -> tuple[Change, list[str]]:
    """How `gist` differs from `earlier`, and the words that it brings in."""
    lines, earlier_lines = (_ATTEMPT.sub("", text.lower()).split("\n") for text in (gist, earlier))
    words, earlier_words = _changed_words(lines, earlier_lines), _changed_words(earlier_lines, lines)
    added = [word for word in words if word not in earlier_words]
    dropped = [word for word in earlier_words if word not in words]
    if not added and not dropped:
        return Change.RESPELLED, []
    if added and dropped and _is_substitution(earlier_words, words, dropped, added):
        return Change.RETARGETED, added
    if (
        not words
        or not earlier_words
        or fuzz.token_set_ratio(" ".join(words), " ".join(earlier_words)) >= similarity * 100
    ):
        return Change.REWORDED, added
    return Change.UNRELATED, added


def _changed_words(lines: list[str], other_lines: list[str]) -> list[str]:
    """Arguments that stay the same would make any two calls look alike, so only the others are compared."""
    return [
        word for line in lines if line not in other_lines for word in _TOKEN.findall(line.partition("=")[2] or line)
    ]


def _is_substitution(old: list[str], new: list[str], dropped: list[str], added: list[str]) -> bool:
    """Whether `new` is `old` with other values in the same few places, as when a template is filled in."""
    old_values, new_values = ([word for word in words if word not in FILLER] for words in (dropped, added))
    if not old_values or not new_values or all(any(_is_same_word(a, b) for a in old_values) for b in new_values):
        return False
    return len(set(added)) <= _MAX_FILLED_WORDS and _template(old, dropped) == _template(new, added)


def _is_same_word(first: str, second: str) -> bool:
    """`policy` to `policies` is a second try; `order1` to `order2` is a second order."""
    stem = Prefix.similarity(first, second)
    shorter, longer = sorted((len(first), len(second)))
    return (first + second).isalpha() and stem >= max(3, shorter - 1) and longer - stem <= 3


def _template(words: list[str], values: list[str]) -> list[str]:
    return [word for word, _ in groupby("" if word in values else word for word in words)]


def stands_in(word: str, text: str) -> bool:
    at = text.find(word)
    while at >= 0:
        if not (text[at - 1 : at].isalnum() or text[at + len(word) : at + len(word) + 1].isalnum()):
            return True
        at = text.find(word, at + 1)
    return False


def names_something_in(word: str, sources: str) -> bool:
    """Whether `word`, or a part of it if it is a path, stands in `sources` as a word of its own."""
    parts = [word, *(part.partition(".")[0] for part in word.split("/")[-2:])]
    return any(len(part) > 2 and stands_in(part, sources) for part in parts)


def is_alike(gist: str, earlier: str, similarity: float) -> bool:
    return fuzz.ratio(gist, earlier) >= similarity * 100
