"""Hides the parts of a text that change on every run and tell an agent nothing."""

import re
from functools import lru_cache

MASK = "§"

_VALUE_FOLLOWS = r"""["']?[ :=#]{1,4}["']?"""

# Known by their form.
_FORMS = {
    "times": (
        r"\d{4}-\d\d-\d\d[t _]\d\d[:_-]\d\d(?:[:_-]\d\d)?(?:[.,_]\d+)?(?:z|[+-]\d\d:?\d\d)?"
        r"|\d\d?:\d\d:\d\d(?:[.,]\d+)?|1[5-9]\d{8}(?:\d{3})?(?:[._]\d+)?(?![a-z0-9])"
    ),
    "durations": (
        r"(?:\d+[dhm] ?){0,2}\d++(?:\.\d+)? ?(?:[mµun]?s|secs?|seconds?|mins?|minutes?)\b"
        r"|(?<![./])(?:\d+[dhm])+\b(?!/)"
    ),
    "ids": (
        r"0x[0-9a-f]{9,}|tmp\w{6,}|[0-9a-f]{8}(?:-[0-9a-f]{4,12})+|\d{1,3}(?:[.-]\d{1,3}){3}(?::\d+)?\b"
        # Hexadecimal or mixed, with the short suffix that pods and jobs get; then a ticket number.
        r"|(?!0x)(?=\d*+[a-z])(?:[0-9a-f]{6,}\b|(?=[a-z0-9]*\d[a-z])[a-z0-9]{8,})(?:-[a-z0-9]{5}\b)?"
        r"|(?!0x)(?=\d*+[a-z]++\d++[a-z])[a-z0-9]{5,}|(?<=[a-z][-_])\d{4,}\b(?![-.]\d)"
    ),
}
# Known by the word before them.
_LABELS = {
    "durations": (
        r"(?:elapsed|duration|latency|took|uptime|[a-z]*(?:time|millis|seconds)(?!s\b|out))\w*"
        rf"{_VALUE_FOLLOWS}\d[\d.:tz-]*[a-z]*"
    ),
    "ids": (
        rf"(?:request|req|trace|span|correlation|run|chunk|call|event)[ _-]?id{_VALUE_FOLLOWS}[\w-]+"
        rf"|(?:pid|id|nonce|seed|ref|reference|revision|etag){_VALUE_FOLLOWS}[a-z_-]{{0,8}}\d[\w-]*"
        r"|(?<=created |started )[a-z]+ #?\d{3,}\b"
    ),
    "counters": (
        rf"(?:attempt|retry|retries|try|poll|request|call|check)s?(?:_?count)?{_VALUE_FOLLOWS}\d+\b"
        r"""|(?:tokens|moves)["']?[:=] ?\d+"""
    ),
}


def _compile(kinds: dict[str, str], gate: str) -> re.Pattern[str]:
    """The gate is a quick look that spares most words the alternatives."""
    return re.compile(rf"(?<![a-z0-9])(?={gate})(?:{'|'.join(f'(?P<{kind}>{form})' for kind, form in kinds.items())})")


_BY_FORM = _compile(_FORMS, r"[a-z]*+\d|tmp")
_BY_LABEL = _compile(_LABELS, "[a-z]")

# Much quicker searches, which find nothing in most texts.
_MAY_BE_VOLATILE = re.compile(r"[0-9]|tmp")
_MAY_HAVE_FORM = re.compile(r"\d(?:[a-z:µ]|\d{3}|-\d|\.\d+\.| [mµuns])|tmp|[a-f]{3}\d|[a-f]{2}\d{3}")
_MAY_HAVE_LABEL = re.compile(
    r"id[\"' :=#]|tr(?:y|ies)|attempt|poll|request|call|check|nonce|seed|time|took|elaps|durat|laten"
    r"|created|started|moves|ref|revision|etag|millis|seconds|tokens"
)
_WITH_DIGITS = re.compile(r"(?<!\w)[^\W\d]*+\d\w*")


def mask_volatile(text: str) -> str:
    """`text` must be lower case."""
    if not _MAY_BE_VOLATILE.search(text):
        return text
    if _MAY_HAVE_LABEL.search(text):
        text = _BY_LABEL.sub(MASK, text)
    return _BY_FORM.sub(MASK, text) if _MAY_HAVE_FORM.search(text) else text


def mask_digits(text: str) -> str:
    """Hide every word that has a digit in it, for where no number can be progress."""
    return _WITH_DIGITS.sub(MASK, text)


@lru_cache(maxsize=256)
def volatile_kinds(text: str) -> tuple[str, ...]:
    return tuple(
        sorted({str(found.lastgroup) for pattern in (_BY_FORM, _BY_LABEL) for found in pattern.finditer(text)})
    )
