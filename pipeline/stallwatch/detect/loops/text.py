"""Turns arguments, results and messages into lines, words and hashes that can be compared in any language."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import repeat
from typing import Any

from xxhash import xxh32_digest, xxh32_intdigest

from stallwatch.events.notices import without_notices
from stallwatch.events.text import NOTICE_PREFIX
from stallwatch.events.values import as_text, parse_if_json

NUMBER = re.compile(r"(?<![a-z0-9_.])[0-9]{1,18}(?:,[0-9]{3}){0,5}(?:\.[0-9]{1,18})?")
CODE = re.compile(r"[=|<>{}\\$`*^\[\]]| -\w")

# Thai, Lao, Burmese, Khmer, kana and Han put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+")
# Full-width, Arabic, Thai and other digits.
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# With the hexadecimal letters gone too, most ids vanish at the speed of one `translate`.
IN_VALUES = b"0123456789abcdefABCDEF.,:-\"' \t\r"
_LONG_LINE = 160
_LONGEST_PROSE = 400
_BREAKS = ("\\n", "{", "}", "[", "]", '","', '", "', "), (", ". ", "。")

_PLACEHOLDER = re.compile(
    r"[\W_]{0,3}(?:(?:\w+ )?(?:redacted|scrubbed|omitted|hidden|masked|filtered|elided|truncated|not recorded)"
    r"(?:[ :][^\n]{0,60}[\]>)])?|\*{3,}|\.{3}|…)[\W_]{0,3}",
    re.IGNORECASE,
)
_CUT_OFF = re.compile(r"(?:[\[(<][^\n\[(<]{0,30}(?:truncated|more char|clipped)[^\n]{0,30}[\])>]|truncated\W?)$", re.I)
_PLACEHOLDER_ENDS = frozenset("])>_*.…dD")
# With this much to compare, equal beginnings are good evidence although the rest was cut.
_ENOUGH_TO_COMPARE = 2000
_SECRET_NAMES = re.compile(r"key|token|secret|passw|auth|credential", re.IGNORECASE)
_CACHE_BUSTER = re.compile(r"(?<=[?&])(?:_+\w?|cb|ts|rnd|rand\w*|nonce|no_?cache|\w*bust\w*)=[\w.-]+")
# Before or after a command. A hash sign with fewer words, or with a number, may name a channel or an issue.
_BLOCK_COMMENT, _LINE_COMMENT = r"/\* [^*]{1,200} \*/", r"""#(?: [^\W\d][^\s"]{0,30}){3}[^\n"]{0,200}"""
_OUTER_COMMENT = re.compile(
    rf"\A(?:{_BLOCK_COMMENT}|{_LINE_COMMENT}\n)\s*+(?!\Z)| (?:{_BLOCK_COMMENT}|{_LINE_COMMENT}(?<!'))\Z"
)
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_MAX_DEPTH = 8


class _UnknownError(Exception):
    """Part of the arguments was redacted or cut off."""


def hash_text(text: str, seed: int = 0) -> int:
    """Never 0, which stands for what is not known."""
    return xxh32_intdigest(text.encode(errors="replace"), seed) or 1


def hash_each(parts: Collection[bytes], seed: int) -> list[bytes]:
    return list(map(xxh32_digest, parts, repeat(seed)))


def skeleton(text: str) -> bytes:
    """A text without its numbers and most ids."""
    return text.encode(errors="replace").translate(None, IN_VALUES)


@lru_cache(maxsize=2048)
def words_of(text: str) -> tuple[str, ...]:
    """The words of a short text, in lower case. In a script without spaces, every three characters are one."""
    words = _WORD.findall(text.lower())
    if not text.isascii():
        words += [run[at : at + 3] for run in _UNSPACED_RUN.findall(text) for at in range(max(len(run) - 2, 1))]
    return tuple(words)


def mentions(text: str, name: str) -> bool:
    """Whether a text has a name, other than as part of a longer Latin word or number."""
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(name.lower())}(?![a-z0-9])", text.lower()))


def is_prose(text: str, fewest_words: int) -> bool:
    """Whether a short text is one line of words, and no code."""
    if len(text) > _LONGEST_PROSE or "\r" in text or CODE.search(text):
        return False
    words = words_of(text)
    return len(words) >= fewest_words and sum(map(str.isalpha, words)) > 0.7 * len(words)


def both_ends(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def is_unknown(text: str) -> bool:
    """Whether a logger left this in place of the content. Two placeholders are not two equal values."""
    if text[-1:] not in _PLACEHOLDER_ENDS or len(text) >= _ENOUGH_TO_COMPARE:
        return False
    if len(text) < 90 and _PLACEHOLDER.fullmatch(text):
        return True
    ending = text[-70:].lower()
    return ("trunc" in ending or "more char" in ending or "clip" in ending) and bool(_CUT_OFF.search(ending))


def result_text(result: Any) -> str | None:
    """A result without our own warnings, or None if it is not known."""
    if result is None:
        return None
    text = _joined(result)
    if NOTICE_PREFIX in text:
        text = _joined(without_notices(result))
    if "\x1b" in text:
        text = _TERMINAL_CODE.sub("", text)
    if text[:1] in "{[":
        text = text.replace("\\n", "\n")
    text = text.strip()
    if not text.isascii():
        text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)
    return None if is_unknown(text) else text


def _joined(result: Any) -> str:
    """MCP and the model providers give a result as a list of text blocks."""
    if isinstance(result, list) and result and all(map(_is_text_block, result)):
        return "\n".join([block["text"] for block in result])
    return as_text(result)


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def in_lines(text: str) -> str:
    """Break JSON and running prose into lines, so that a part of it can be known again."""
    if len(text) > _LONG_LINE * (text.count("\n") + 1):
        for mark in _BREAKS:
            text = text.replace(mark, "\n")
    return text


def argument_texts(args: Any) -> dict[str, str] | None:
    """Each argument as one line, whatever its key order and spacing. None if the arguments are not known."""
    if args is None:
        return None
    try:
        if not isinstance(args, dict):
            return {"": _canonical(args, "", 0)}
        return {name: _canonical(args[name], name, 0) for name in sorted(args)}
    except _UnknownError:
        return None


def _canonical(value: Any, name: str, depth: int) -> str:
    if isinstance(value, str):
        parsed = parse_if_json(value) if value[:1] in "{[" and depth < _MAX_DEPTH else value
        if parsed is value:
            return _canonical_text(value, name)
        value = parsed
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return "{" + ", ".join(f"{key}={_canonical(value[key], key, depth + 1)}" for key in sorted(value)) + "}"
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return "[" + ", ".join(_canonical(item, name, depth + 1) for item in value) + "]"
    return as_text(value)


def _canonical_text(text: str, name: str) -> str:
    # Loggers often cut a long argument to a fixed length and add only an ellipsis.
    is_cut = text.endswith(("...", "…")) and 40 <= len(text) < _ENOUGH_TO_COMPARE and text[-4] not in "/ "
    if (is_cut or is_unknown(text)) and not _SECRET_NAMES.search(name):
        raise _UnknownError
    if "# " in text or "/* " in text:
        text = _OUTER_COMMENT.sub("", text)
    # In code, indentation can be the whole point of an edit.
    if "\n" in text:
        return text.strip().replace("\n", "\r")
    return " ".join((_CACHE_BUSTER.sub("", text) if "?" in text else text).split())
