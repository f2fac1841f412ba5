"""A prompt's text, with the source line of every character."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field

_ESCAPE_OR_NEWLINE = re.compile(
    r"\n|\\(?:\n[ \t]*|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|N\{[\w -]{1,90}\}|.)"
)
_NEWLINE = re.compile(r"\n")
_SIMPLE_ESCAPES = {"n": "\n", "r": "", "t": " ", "N": " ", "\n": ""}


@dataclass
class Prompt:
    """A whole text file, or one string of a structured file together with the strings joined to it."""

    # The first and last line of each string, counting concatenated ones as one.
    strings: list[tuple[int, int]] = field(default_factory=list)
    _parts: list[str] = field(default_factory=list)
    _offsets: list[int] = field(default_factory=list)
    _lines: list[int] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def line_at(self, offset: int) -> int:
        return self._lines[bisect_right(self._offsets, offset) - 1]

    def append(self, source: str, line: int, *, escaped: bool = False) -> None:
        """Add text as it is written from `line` on. Escapes are undone here, since parsers forget where they were."""
        position = 0
        for mark in (_ESCAPE_OR_NEWLINE if escaped else _NEWLINE).finditer(source):
            self._add(source[position : mark.start()] + _unescape(mark[0]), line)
            line += mark[0].count("\n")
            position = mark.end()
        self._add(source[position:], line)

    def _add(self, text: str, line: int) -> None:
        self._offsets.append(self._offsets[-1] + len(self._parts[-1]) if self._parts else 0)
        self._lines.append(line)
        self._parts.append(text)


def _unescape(mark: str) -> str:
    if mark == "\n":
        return mark
    if mark[1] in "uUx" and len(mark) > 2:
        # Half of a surrogate pair cannot be printed, and no rule looks at emoji.
        return "\ufffd" if 0xD800 <= (code := int(mark[2:], 16)) <= 0xDFFF else chr(code)
    return _SIMPLE_ESCAPES.get(mark[1], mark[1])
