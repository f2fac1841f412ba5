"""Takes our own warnings out of a tool result, wherever a harness has put them."""

import re
from typing import Any

from stallwatch.events.text import NOTICE_PREFIX
from stallwatch.events.values import as_text

_PREFIX = re.escape(NOTICE_PREFIX)
_NOTICE = re.compile(rf"\s{{0,8}}{_PREFIX}[^\n]*")
# In JSON text, a notice ends with its string or at an escaped line end.
_IN_JSON = rf'{_PREFIX}(?:[^"\\\n]|\\[^n])*+'
_STRING = rf'"{_IN_JSON}(?:\\n{_IN_JSON})*+"'
_MEMBER = rf'(?:\{{"type": ?"text", ?"text": ?{_STRING}\}}|(?:"[\w -]{{1,40}}": ?)?{_STRING})'
_NOTICE_IN_JSON = re.compile(rf',\s{{0,40}}{_MEMBER}|{_MEMBER},\s*|(?:\\n| ){{1,8}}{_IN_JSON}(?=["\\])')


def without_notices(result: Any) -> Any:
    """The result as the tool gave it. One that is nothing but a notice stays, since it shows a blocked call."""
    if result is None or NOTICE_PREFIX not in as_text(result) or is_notice(result):
        return result
    return _strip(result)


def _strip(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strip(item) for key, item in value.items() if not is_notice(item)}
    if isinstance(value, list):
        return [_strip(item) for item in value if not is_notice(item)]
    if not isinstance(value, str) or NOTICE_PREFIX not in value:
        return value
    if value.startswith(("{", "[")):
        value = _NOTICE_IN_JSON.sub("", value)
    stripped = _NOTICE.sub("", value)
    return stripped.lstrip("\n") if value.startswith(NOTICE_PREFIX) else stripped


def is_notice(value: Any) -> bool:
    if isinstance(value, dict) and value.keys() == {"type", "text"}:
        value = value["text"]
    return isinstance(value, str) and NOTICE_PREFIX in value and not _NOTICE.sub("", value).strip()
