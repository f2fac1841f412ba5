"""`stallwatch: ignore` comments, in whatever comment syntax the file has."""

import re
from collections import defaultdict

from stallwatch.errors import InputError
from stallwatch.lint.rules import RULE_NAMES, Hit

_COMMENT = re.compile(r"stallwatch:[ \t]*ignore(?P<file>-file)?(?![\w-])(?:\[(?P<rules>[^\]\n]*)\])?", re.IGNORECASE)
_WORD = re.compile(r"\w")


class Suppressions:
    def __init__(self, source: str, place: str) -> None:
        self._in_file: set[str] = set()
        self._on_line: defaultdict[int, set[str]] = defaultdict(set)
        for number, line in enumerate(source.split("\n"), 1):
            if found := _COMMENT.search(line):
                rules = _named_rules(found["rules"], f"{place}:{number}")
                stands_alone = not _WORD.search(line, 0, found.start())
                (self._in_file if found["file"] else self._on_line[number + stands_alone]).update(rules)

    def cover(self, hit: Hit) -> bool:
        """A comment at either end of a string covers all of it, since none can stand inside."""
        lines = [*hit.lines, *(end for ends in hit.prompt.strings if ends[0] <= hit.line <= ends[1] for end in ends)]
        return hit.rule.name in self._in_file or any(hit.rule.name in self._on_line.get(line, ()) for line in lines)


def without_comments(text: str) -> str:
    """Blank out the comments of a plain text, so that they are not read as part of a sentence."""
    return _COMMENT.sub(lambda found: " " * len(found[0]), text)


def _named_rules(names: str | None, place: str) -> list[str]:
    rules = RULE_NAMES if names is None else [name.strip().lower() for name in names.split(",")]
    for rule in rules:
        if rule not in RULE_NAMES:
            raise InputError(f"{place}: there is no rule {rule!r} to ignore; the rules are {', '.join(RULE_NAMES)}")
    return rules
