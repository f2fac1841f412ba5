"""Tells real content from what a logger left in its place. Two placeholders are not two equal values."""

import re

_PLACEHOLDER = re.compile(
    r"[\W_]{0,3}(?:(?:\w+ )?(?:redacted|scrubbed|omitted|hidden|masked|filtered|elided|truncated|not recorded)"
    r"(?:[ :][^\n]{0,60}[\]>)])?|\*{3,}|\.{3}|…)[\W_]{0,3}",
    re.IGNORECASE,
)
_CUT_OFF = re.compile(
    r"(?:[\[(<][^\n\[(<]{0,30}(?:truncated|more char|clipped)[^\n]{0,30}[\])>]|truncated\W?)\s*$", re.I
)
_LONGEST_PLACEHOLDER = 90
_LAST_CHARACTERS = frozenset("])>_*.…dD")

# With this much to compare, equal beginnings are good evidence although the rest was cut.
_ENOUGH_TO_COMPARE = 2000


def is_unknown(text: str) -> bool:
    if text[-1:] not in _LAST_CHARACTERS or len(text) >= _ENOUGH_TO_COMPARE:
        return False
    if len(text) < _LONGEST_PLACEHOLDER and _PLACEHOLDER.fullmatch(text):
        return True
    ending = text[-70:].lower()
    return ("trunc" in ending or "more char" in ending or "clip" in ending) and bool(_CUT_OFF.search(ending))


def is_cut_short(argument: str) -> bool:
    """Loggers often cut a long argument to a fixed length and add only an ellipsis."""
    return 40 <= len(argument) < _ENOUGH_TO_COMPARE and argument.endswith(("...", "…")) and argument[-4] not in "/ "
