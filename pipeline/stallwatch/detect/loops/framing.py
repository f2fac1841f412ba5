"""What a harness puts round its results, learned from the session: tokens, a first or last line, and whole lines."""

import re
import string
from itertools import islice
from typing import Literal, NamedTuple

import msgspec
from xxhash import xxh32_intdigest

from stallwatch.detect.loops.hints import EXIT_CODE, FAILURE
from stallwatch.detect.loops.noise import TOKEN, is_another_value, nearly_always
from stallwatch.detect.loops.text import IN_VALUES, skeleton, words_of

_FRAME_TOKENS = 24
_FRAME_CHARS = 240
_UNLIKE_IN_A_ROW = 3
_LABEL = re.compile(r"\W{0,4}[^\W\d]{2,3}")
_EDGE_LINE_CHARS = 160

# Boilerplate is looked for in so many lines at the start and at the end of a result.
_HEAD_LINES = 8
_TAIL_LINES = 24
_NEXT_FIELD = re.compile(r"""(?<=,)(?= ?\{?"\w{1,40}":)|(?<=\n)""")
_BETWEEN = ",\r\n"
_NO_WORDS = (string.punctuation + string.hexdigits + " \t\r").encode()
_SHORTEST_KEY = 3
_PROVED = 3
_MOST_CREDIT = 6
_KEPT_STAMPS = 4
_STAMP_CHARS = 64

# How a call follows the last one: it is the same, a retry of a failure, or another of the same program or of any other.
Sequel = Literal["same", "retry", "like", "unlike"]


class _Place(NamedTuple):
    first: str
    # Empty while the token has never changed.
    latest: str = ""
    changes: int = 0


Stamp = tuple[int, int, str]


class Frame(msgspec.Struct, array_like=True, frozen=True):
    """What a harness puts round every result, learned by the place of each token from either end.

    A place whose token has never changed is the harness's wording. One that holds another value nearly every time
    is a stamp, such as a receipt or a running count. Any other place belongs to the content, and is None.
    """

    results: int = 0
    ends: tuple[list[_Place | None], ...] = ()
    # Until it has been seen round different answers to different calls, a number in it may be one tool's progress.
    is_proved: bool = False

    def take(self, text: str, *, is_other_call: bool) -> tuple["Frame", list[Stamp], str]:
        """The frame with this result learned, the result's stamps, and the result without the frame.

        A stamp is its span and the value that it had in the session's first result.
        """
        if self.results and not any(self.ends):
            return self, [], text
        head, head_stamps, head_wording, head_differs = self._follow(0, text[:_FRAME_CHARS])
        tail, tail_stamps, tail_wording, tail_differs = self._follow(1, text[: -_FRAME_CHARS - 1 : -1])
        stamps = head_stamps + [
            (len(text) - stop, len(text) - start, first[::-1])
            for start, stop, first in reversed(tail_stamps)
            if not head_stamps or len(text) - stop >= head_stamps[-1][1]
        ]
        is_proved = self.is_proved or (is_other_call and (head_differs or tail_differs))
        body = text[head_wording : len(text) - tail_wording] if is_proved else text
        return Frame(self.results + 1, (head, tail), is_proved), stamps, body

    def _follow(self, end: int, text: str) -> tuple[list[_Place | None], list[Stamp], int, bool]:
        tokens = TOKEN.finditer(text)
        if not self.results:
            return [_Place(found[0]) for found in islice(tokens, _FRAME_TOKENS)], [], 0, False
        places: list[_Place | None] = []
        stamps, wording, unlike, differs = [], 0, 0, False
        for place, found in zip(self.ends[end], tokens, strict=False):
            token, now = found[0], None
            if place and token == place.first and not place.changes:
                now = place
            elif place and is_another_value(token, place.first):
                changes = place.changes + (token != (place.latest or place.first))
                if nearly_always(changes, self.results):
                    now = _Place(place.first, token, changes)
                    # Amid content that differs, two results can have values in one place by chance.
                    stamps += [(*found.span(), place.first)] * (self.results > 1 or None not in places)
            elif place:
                differs = True
            places.append(now)
            wording = found.end() if now and None not in places else wording
            unlike = 0 if now else unlike + 1
            if unlike == _UNLIKE_IN_A_ROW:
                break
        while places and places[-1] is None:
            places.pop()
        return places, stamps, wording, differs


def without_stamps(text: str, stamps: list[Stamp]) -> str:
    """Give each stamp its first value, so that the session's first result, too, compares equal to later ones."""
    for start, stop, first in reversed(stamps):
        text = f"{text[:start]}{first}{text[stop:]}"
    return text


class EdgeLine(msgspec.Struct, array_like=True, frozen=True):
    """A first or last line that has opened every result with the same word, and gone on in other words each time."""

    first: str
    latest: int
    changes: int = 0


def follow_edges(known: tuple[EdgeLine | None, ...], text: str, results: int, gist: str) -> tuple[EdgeLine | None, ...]:
    """The first line and the last, with this result learned. `results` is how many came before it.

    A line whose new words are the call's own is the answer, as in "Installed: requests".
    """
    edges: list[EdgeLine | None] = []
    for edge, line in zip(known or (None, None), (text.partition("\n")[0], text.rpartition("\n")[2]), strict=True):
        label, wording, now = _LABEL.match(line), xxh32_intdigest(skeleton(line)), None
        if label and len(line) < min(len(text), _EDGE_LINE_CHARS):
            if not results:
                now = EdgeLine(line, wording)
            elif edge and edge.first.startswith(label[0]) and not _answers(line, edge.first, gist):
                changes = edge.changes + (wording != edge.latest)
                now = EdgeLine(edge.first, wording, changes) if nearly_always(changes, results) else None
        edges.append(now)
    return tuple(edges)


def _answers(line: str, first: str, gist: str) -> bool:
    new = set(words_of(line)).difference(words_of(first))
    return any(len(word) > 2 and word.isalpha() for word in new.intersection(words_of(gist)))


def with_first_edges(text: str, edges: tuple[EdgeLine | None, ...]) -> str:
    head, tail = edges
    text = head.first + text[text.index("\n") :] if head else text
    return text[: text.rindex("\n") + 1] + tail.first if tail else text


class _Line(msgspec.Struct, array_like=True, frozen=True, gc=False):
    # Rises each time that the line outlasts a change of call and answer, and falls when a result lacks it.
    credit: int = 0
    # Above 0 if, at those times, its numbers changed more than twice as often as they stayed. Progress that two tools
    # report in turn changes half the time.
    changes: int = 0
    has_changed: bool = False
    is_in_every_result: bool = False
    # How the session's first result had it, if it may turn out to be a stamp.
    first: str = ""

    def says_nothing(self) -> bool:
        return self.credit >= _PROVED and (self.changes > 0 or not self.has_changed)

    def seen_again(self, *, has_changed: bool, counts: bool) -> "_Line":
        changes = max(min(self.changes + counts * (1 if has_changed else -2), _PROVED), -_PROVED)
        credit = min(self.credit + counts, _MOST_CREDIT)
        return _Line(credit, changes, self.has_changed or has_changed, self.is_in_every_result, self.first)


class Boilerplate(msgspec.Struct, array_like=True, frozen=True):
    """Whole lines or JSON fields that come with results whatever the call, known by their words.

    One that never changes is the harness's wording. One whose numbers mostly change with the call is a stamp. One that
    changes now and then, such as a game's score, is content.
    """

    # For the lines near the ends of the latest result, a hash of each by the hash of its words.
    latest: dict[int, int] = {}
    lines: dict[int, _Line] = {}

    def take(self, text: str, gist: str, sequel: Sequel) -> tuple["Boilerplate", str, set[str]]:
        """With this result learned, the result with its stamps as they first were, and the lines that say nothing."""
        parts = _parts(text)
        if len(parts) == 1 and not self.lines:
            return _NO_LINES, text, set()
        places = [*range(min(len(parts), _HEAD_LINES)), *range(max(len(parts) - _TAIL_LINES, _HEAD_LINES), len(parts))]
        ends = [parts[at].rstrip(_BETWEEN) for at in places]
        keys, now = _hashes(ends)
        if not self.latest:
            return Boilerplate(now, _first_lines(keys, ends)), text, set()
        lines, stock = self._follow(keys, ends, now, gist, sequel), set()
        for at, key, line in zip(places, keys, ends, strict=True) if lines else ():
            known = lines.get(key)
            if known and known.says_nothing() and not _is_verdict(line.lower(), at):
                if known.has_changed:
                    parts[at] = known.first + parts[at][len(line) :] if known.first else ""
                stock.add(known.first or line)
        return Boilerplate(now, lines), "".join(parts).rstrip() if stock else text, stock

    def _follow(
        self, keys: list[int], ends: list[str], now: dict[int, int], gist: str, sequel: Sequel
    ) -> dict[int, _Line]:
        new = (line for key, line in zip(keys, ends, strict=True) if key not in self.latest)
        # Like calls get like answers. That shows a harness only from the start, and in more than an echo of the call.
        is_other_answer = sequel in ("like", "unlike") and any(
            not (_quotes(line, gist) if sequel == "unlike" else _answers(line, "", gist)) for line in new
        )
        lines = {
            key: _Line(line.credit - 2, line.changes, line.has_changed, first=line.first)
            for key, line in self.lines.items()
            if key not in now and line.credit > 2
        }
        for key in now.keys() & (self.lines.keys() | (self.latest.keys() if sequel == "unlike" else ())):
            line, before = self.lines.get(key) or _Line(), self.latest.get(key)
            has_changed = before not in (None, now[key])
            if sequel == "retry":
                counts = has_changed and line.is_in_every_result and (key != keys[0] or ends[0][:1] == "{")
            else:
                counts = is_other_answer and before is not None and (sequel == "unlike" or line.is_in_every_result)
            # The rows of a table have the same words too.
            if not has_changed or keys.count(key) == 1:
                lines[key] = line.seen_again(has_changed=has_changed, counts=counts)
        return lines


_NO_LINES = Boilerplate({0: 0})


def without_lines(text: str, lines: set[str]) -> str:
    return "".join([part for part in _parts(text) if part.rstrip(_BETWEEN) not in lines]).strip()


def _parts(text: str) -> list[str]:
    """Lines or JSON fields, each with what parts it from the next."""
    return _NEXT_FIELD.split(text) if text[:1] in "{[" else text.splitlines(keepends=True) or [""]


def _hashes(lines: list[str]) -> tuple[list[int], dict[int, int]]:
    """The key of each line, and for each key a hash of its lines.

    A line is known by its words. One without any, such as an amount under its heading, goes by the line above.
    """
    encoded = "\n".join(lines).encode(errors="replace")
    keys, hashes, above = [], dict[int, int](), b""
    for words, line in zip(encoded.translate(None, _NO_WORDS).split(b"\n"), encoded.split(b"\n"), strict=True):
        key = xxh32_intdigest(words if len(words) >= _SHORTEST_KEY else above + b" " + line.translate(None, IN_VALUES))
        keys.append(key)
        hashes[key], above = xxh32_intdigest(line, hashes.get(key, 0)), words
    return keys, hashes


def _is_verdict(line: str, place: int) -> bool:
    """An exit code, or an opening error, can come with every result too."""
    return bool(EXIT_CODE.search(line) or (not place and FAILURE.search(line)))


def _quotes(line: str, gist: str) -> bool:
    return any(len(value := argument.partition("=")[2]) > 3 and value in line for argument in gist.split("\n"))


def _first_lines(keys: list[int], ends: list[str]) -> dict[int, _Line]:
    """The session's first result needs only one more to prove its lines."""
    numbered = [line for line in ends if len(line) <= _STAMP_CHARS and any(map(str.isdigit, line))]
    kept = {*numbered[:1], *numbered[-_KEPT_STAMPS:]}
    return {
        key: _Line(_PROVED - 1, is_in_every_result=True, first=line if line in kept else "")
        for key, line in zip(keys, ends, strict=True)
    }
