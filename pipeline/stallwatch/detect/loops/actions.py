"""What a call asks for, in a form that ignores how it was spelled."""

import re
from functools import lru_cache
from typing import Any

from stallwatch.detect.loops.unknown import is_cut_short, is_unknown
from stallwatch.events.values import as_text, parse_if_json

_NONCES = re.compile(r"_+\w?|.*nonce|cache_?bust\w*|attempt|retry(?:_?count)?", re.I)
_TAGS = re.compile(
    r"(?:x[-_])?(?:request|correlation)[-_]?id|(?:x[-_])?trace\w*|idempotency[-_]?key|ref", re.IGNORECASE
)
_TAG_HEADERS = re.compile(r"x-(?:request|correlation|trace)-id|traceparent|idempotency-key|nonce", re.IGNORECASE)
_SUBJECT_KEYS = frozenset({"url", "endpoint", "element", "query", "body"})
_CACHE_BUSTER = re.compile(r"(?<=[?&])(?:_+\w?|cb|ts|r|rnd|rand\w*|nonce|no_?cache|\w*bust\w*)=[\w.-]+")
_SECRETS = re.compile(r"key|token|secret|passw|auth|credential", re.IGNORECASE)
_COMMAND_KEYS = frozenset({"command", "cmd"})
_COMMENTARY_KEYS = frozenset({"description", "explanation", "justification", "reason", "thought"})
_NOTE_KEYS = frozenset({"thought", "thoughts", "thinking", "reasoning", "reflection", "todos", "todo", "plan"})
_PROSE = re.compile(r"(?:[^\W\d_]+[,.:;!?']*[a-z]{0,2} ){4}")
_CODE = re.compile(r"[=|>{}\\$`]| -\w")
_MAX_DEPTH = 8

GIST_CHARS = 240


class _UnknownError(Exception):
    """Part of the arguments was redacted or cut off."""


def canonical_args(args: Any, ignored: tuple[str, ...] = ()) -> str | None:
    """One line per argument, without key order, spacing, nonces or commentary. None if they are not known."""
    if args is None:
        return None
    try:
        if not isinstance(args, dict):
            return _canonical(args, "", 0)
        keys = _telling_keys(tuple(args))
        return "\n".join([f"{key}={_canonical(args[key], key, 0)}" for key in keys if key not in ignored])
    except _UnknownError:
        return None


@lru_cache(maxsize=1024)
def _telling_keys(keys: tuple[str, ...]) -> list[str]:
    commentary = _COMMENTARY_KEYS if _COMMAND_KEYS.intersection(keys) else ()
    # Beside an address or a description, such an id only tags the request. Alone, it says what the call is about.
    tags = _TAGS if _SUBJECT_KEYS.intersection(keys) else _NONCES
    return sorted(
        key
        for key in keys
        if len(keys) == 1 or not (_NONCES.fullmatch(key) or tags.fullmatch(key) or key in commentary)
    )


def nonces_of(args: Any, ignored: tuple[str, ...]) -> list[str]:
    """The values that were left out of the action, which a result may echo."""
    if not isinstance(args, dict) or (len(telling := _telling_keys(tuple(args))) == len(args) and not ignored):
        return []
    values = (value for key, value in args.items() if key in ignored or key not in telling)
    return [value for value in values if isinstance(value, str) and len(value) >= 3]


def _canonical(value: Any, key: str, depth: int) -> str:
    if isinstance(value, str):
        parsed = parse_if_json(value) if value[:1] in "{[" and depth < _MAX_DEPTH else value
        if parsed is value:
            return _canonical_text(value, key)
        value = parsed
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        names = sorted(name for name in value if not _TAG_HEADERS.fullmatch(name))
        return "{" + ", ".join(f"{name}={_canonical(value[name], name, depth + 1)}" for name in names) + "}"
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
    if "?" in text:
        text = _CACHE_BUSTER.sub("", text)
    if key in _COMMAND_KEYS and " # " in text:
        command, _, comment = text.rpartition(" # ")
        return text if "'" in comment or '"' in comment else command
    return text


def gist_of(action: str) -> str:
    """The bounded part of an action that is kept for fuzzy comparison."""
    half = GIST_CHARS // 2
    return action if len(action) <= GIST_CHARS else f"{action[:half]} … {action[-half:]}"


def values_of(action: str) -> list[str]:
    return [line.partition("=")[2] or line for line in action.split("\n")]


def is_note(args: Any) -> bool:
    """Whether a call only writes down thoughts or a to-do list, judged by its arguments and never by its name."""
    if not isinstance(args, dict) or _NOTE_KEYS.isdisjoint(args):
        return False
    # A "plan" of one word is a subscription.
    return any(" " in as_text(args[key]) or isinstance(args[key], list) for key in _NOTE_KEYS.intersection(args))


def is_prose(gist: str) -> bool:
    """Whether a call has one argument, and that is a sentence."""
    text = gist.partition("=")[2]
    if text.count(" ") < 2 or "\n" in text or _CODE.search(text):
        return False
    return bool(_PROSE.search(text)) or (text[0].isupper() and text[-1] in ".?!")
