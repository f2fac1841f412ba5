"""Hides the parts of a text that change on every run and tell an agent nothing."""

import re
from functools import lru_cache

_VALUE_FOLLOWS = r"""["']?[ :=#]{1,4}["']?"""
_KINDS = {
    "times": (
        r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(?::\d\d)?(?:[.,]\d+)?(?:z|[+-]\d\d:?\d\d)?"
        r"|\d\d?:\d\d:\d\d(?:[.,]\d+)?|1[5-9]\d{8}(?:\d{3})?(?:\.\d+)?\b"
    ),
    "durations": (
        r"(?:\d+[hm] ?)*\d+(?:\.\d+)? ?(?:[mµun]?s|secs?|seconds?|mins?|minutes?)\b|(?<![./])\d+[mh]\b(?!/)"
        rf"|(?:elapsed|duration|latency|took|uptime|(?:wall|response)[ _]?time)\w*{_VALUE_FOLLOWS}[\d.:]+[a-z]*"
    ),
    "ids": (
        rf"(?:request|req|trace|span|correlation|run|chunk|call|event)[ _-]?id{_VALUE_FOLLOWS}[\w-]+"
        rf"|(?:pid|id|nonce|seed){_VALUE_FOLLOWS}\d[\w-]*"
        r"|0x[0-9a-f]{4,}|tmp\w{6,}|[0-9a-f]{8}(?:-[0-9a-f]{4,12})+"
        r"|(?=[a-z]*\d)(?=\d*[a-z])(?:[0-9a-f]{6,}\b|(?=[a-z0-9]*\d[a-z])[a-z0-9]{8,})"
    ),
    "counters": rf"(?:attempt|retry|retries|try|poll|request|call|check)s?(?:_?count)?{_VALUE_FOLLOWS}\d+\b",
}
_VOLATILE = re.compile(
    "(?<![a-z0-9])(?:" + "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items()) + ")"
)

# Every volatile part that has no label holds one of these; most short texts can skip the slow pattern.
_WORTH_A_LOOK = re.compile(r"\d(?:[a-z:µ]|\d{6}| ?[mµuns])|tmp|id\b|[a-z]\d|(?:t|y|s|l|k|d|n|e)[\"' :=#]{1,5}\d")

MASK = "§"


def mask_volatile(text: str) -> str:
    """`text` must be lower case."""
    return _VOLATILE.sub(MASK, text) if _WORTH_A_LOOK.search(text) else text


@lru_cache(maxsize=256)
def volatile_kinds(text: str) -> tuple[str, ...]:
    return tuple(sorted({str(found.lastgroup) for found in _VOLATILE.finditer(text)}))
