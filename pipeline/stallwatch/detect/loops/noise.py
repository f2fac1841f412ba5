"""What changes on every step and tells the agent nothing: known by its form, or learned from the session."""

import re
from functools import lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple

import msgspec
from xxhash import xxh32_intdigest

from stallwatch.detect.loops.text import hash_text, is_prose, skeleton, words_of

MASK = "§"

_VALUE_FOLLOWS = r"""["']?[ :=#]{1,4}["']?"""
_FORMS = {
    "times": (
        r"(?:\d{4}-\d\d-\d\d[t _])?\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:z|[+-]\d\d:?\d\d)?|1[5-9]\d{8}(?:\.?\d+)?"
        r"|(?<![:(])(?:[01]\d|2[0-3]):[0-5]\d(?![\d:])"
    ),
    "durations": (
        r"(?:\d{1,3}[dhm] ?){0,2}\d++(?:\.\d+)? ?(?:[mµun]?s|secs?|seconds?|mins?|minutes?)\b|(?:\d{1,4}[dhm])+\b"
    ),
    # Letters and digits in turn, a short letter prefix as on a page's elements, or a ticket number.
    "ids": (
        r"[0-9a-f]{8}(?:-[0-9a-f]{4,12})+|0x[0-9a-f]{9,}|(?!0x)(?=[a-z]*+\d++[a-z]|[a-f]++\d++\b)[a-z0-9]{6,}"
        r"|[a-z]\d{2,}\b|(?<=[a-z][-_])\d{4,}\b|(?<=\[)\d{1,5}(?=\] ?[<a-z])|\d{12,}"
    ),
}
_LABELS = {
    "durations": rf"(?:elapsed|duration|latency|took|time(?!s\b|out)|_ms)\w*{_VALUE_FOLLOWS}\d[\d.]*",
    "ids": rf"(?:(?<![a-z])(?:p?id|ref|index|revision)|(?:request|trace)id){_VALUE_FOLLOWS}[a-z_-]{{0,8}}[\d§][\w-]*",
    "counters": rf"(?:attempt|retry|retries){_VALUE_FOLLOWS}\d[\d.]*",
}


def _named(kinds: dict[str, str]) -> str:
    return "|".join(f"(?P<{kind}>{form})" for kind, form in kinds.items())


# The look ahead spares words without a digit all the alternatives.
_BY_FORM = re.compile(rf"(?<![a-z0-9])(?<!\d\.)(?=[a-z]*+\d)(?:{_named(_FORMS)})")
_BY_LABEL = re.compile(_named(_LABELS))
_MAY_HAVE_LABEL = re.compile(r"id\W|ela|dur|lat|too|tim|_ms|re[fvt]|ind|att")
_SCORE = re.compile(rf"score{_VALUE_FOLLOWS}\d[\d.]*")
_FEWEST_HITS = 3
_MAY_BE_RANDOM = re.compile("[a-z][A-Z0-9][A-Za-z0-9]?[A-Z]|[A-Z][A-Z0-9][a-z]{1,2}[A-Z0-9]")
_LONG_TOKEN = re.compile("[A-Za-z0-9+/]{24,}|[A-Za-z0-9]{8,}")
_ODD_PAIR = re.compile("[A-Za-z](?=[A-Z0-9])|[0-9](?=[A-Za-z])")
_DIGIT = re.compile("[0-9]")
_BLOB = re.compile(
    r"(?<![\w+/])(?=[A-Za-z+/]{0,40}\d)(?=[^A-Z]{0,24}[A-Z])[A-Za-z0-9+/]{64,}=*|(?<=characters\] )\[digest \w+\]"
)
# Most texts fail this quick look.
_AS_BASE64 = bytes(ord("x") if re.fullmatch(rb"[A-Za-z0-9+/]", bytes([code])) else ord(" ") for code in range(256))
_SHORTEST_BLOB = b"x" * 64

_TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-.,:_][A-Za-z0-9]+)*|[^\W_A-Za-z0-9]+")
_FRAME_TOKENS = 24
_FRAME_CHARS = 240
_SHORTEST_RECEIPT = 6
_UNLIKE_IN_A_ROW = 3
_LABEL = re.compile(r"\W{0,4}[^\W\d]{2,3}")
_EDGE_LINE_CHARS = 160

_NONCE_NAMES = re.compile(r"_+\w?|.*nonce|cache_?bust\w*|attempt|retry(?:_?count)?|idempotency.key", re.IGNORECASE)
_NONCE_OR_TRACE_NAMES = re.compile(rf"{_NONCE_NAMES.pattern}|(?:request|correlation|trace).?id", re.IGNORECASE)
_COMMENT_NAMES = frozenset({"description", "explanation", "justification", "reason", "thought"})
_COMMAND_NAMES = frozenset({"command", "cmd"})
_TAG = re.compile(r"[A-Za-z0-9_:+.-]{1,48}(?<!\.[a-z]{2})(?<!\.[a-z]{3})|\{[^{}]{1,160}\}")
_MAX_TAGS = 4
_PROOFS_OF_COMMENTARY = 2


def without_blobs(text: str) -> str:
    """Drop inline images and the like, and the hash that stands for the middle of a clipped text."""
    may_have_one = _SHORTEST_BLOB in text.encode(errors="replace").translate(_AS_BASE64) or "[digest " in text
    return _BLOB.sub(MASK, text) if may_have_one else text


def mask_forms(text: str) -> str:
    """A text in lower case, with its times, durations, ids and attempt counters hidden."""
    plain = text.lower()
    text = _LONG_TOKEN.sub(_mask_if_random, text).lower() if _MAY_BE_RANDOM.search(text) else plain
    if not _DIGIT.search(plain):
        return text
    masked = _BY_FORM.sub(MASK, _BY_LABEL.sub(MASK, text) if _MAY_HAVE_LABEL.search(text) else text)
    # Many scores rank the hits of a search. One or two are the answer.
    if "score" in masked and (ranked := _SCORE.subn(MASK, masked))[1] >= _FEWEST_HITS:
        masked = ranked[0]
    # A page of nothing but ids or times is data.
    masks = masked.count(MASK)
    return plain if masks >= 5 and sum(map(str.isalpha, masked)) < 3 * masks else masked


def _mask_if_random(found: re.Match[str]) -> str:
    """Random letters change case far more often than a name in camel case does."""
    token = found[0]
    is_random = (
        len(_ODD_PAIR.findall(token)) >= 0.42 * len(token) and sum(map(str.islower, token)) > 1 and not token.islower()
    )
    return MASK if is_random else token


def forms_in(text: str) -> tuple[str, ...]:
    """The kinds of noise that `mask_forms` would hide."""
    return tuple({str(found.lastgroup): 0 for pattern in (_BY_FORM, _BY_LABEL) for found in pattern.finditer(text)})


def _is_another_value(token: str, earlier: str) -> bool:
    """Two numbers or ids, or two strings of one length, as receipts are."""
    if _DIGIT.search(token) and _DIGIT.search(earlier):
        return abs(len(token) - len(earlier)) <= 5
    return len(token) == len(earlier) >= _SHORTEST_RECEIPT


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
        tokens = _TOKEN.finditer(text)
        if not self.results:
            return [_Place(found[0]) for found in islice(tokens, _FRAME_TOKENS)], [], 0, False
        places: list[_Place | None] = []
        stamps, wording, unlike, differs = [], 0, 0, False
        for place, found in zip(self.ends[end], tokens, strict=False):
            token, now = found[0], None
            if place and token == place.first and not place.changes:
                now = place
            elif place and _is_another_value(token, place.first):
                changes = place.changes + (token != (place.latest or place.first))
                if _nearly_always(changes, self.results):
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
                now = EdgeLine(edge.first, wording, changes) if _nearly_always(changes, results) else None
        edges.append(now)
    return tuple(edges)


def _answers(line: str, first: str, gist: str) -> bool:
    new = set(words_of(line)).difference(words_of(first))
    return any(len(word) > 2 and word.isalpha() for word in new.intersection(words_of(gist)))


def with_first_edges(text: str, edges: tuple[EdgeLine | None, ...]) -> str:
    head, tail = edges
    text = head.first + text[text.index("\n") :] if head else text
    return text[: text.rindex("\n") + 1] + tail.first if tail else text


def _nearly_always(changes: int, chances: int) -> bool:
    """A coarse stamp comes out the same now and then."""
    return changes >= chances - chances // 4


class Tags(msgspec.Struct, array_like=True, frozen=True):
    """Arguments that every call so far has had, nearly each time with another number or id."""

    calls: int = 0
    # The latest value of each, and how often it has changed.
    latest: dict[str, tuple[str, int]] = {}
    # A hash of the first call's tool and texts, until a call asks something else. Up to then the arguments that
    # change may be what the calls are about: the items of a batch.
    first: int | None = None

    def take(self, tool: str, arguments: dict[str, str]) -> tuple["Tags", set[str]]:
        """The tags with this call learned, and the names of those that are known to be noise."""
        if self.calls and not self.latest:
            return self, set()
        tokens = {name: value for name, value in arguments.items() if len(name) <= 32 and _TAG.fullmatch(value)}
        texts = hash_text(" ".join([tool, *(value for name, value in arguments.items() if name not in tokens)]))
        if not self.calls:
            return Tags(1, {name: (value, 0) for name, value in islice(tokens.items(), _MAX_TAGS)}, texts), set()
        latest = {}
        for name, (earlier, changes) in self.latest.items():
            token = tokens.get(name, "")
            changed = changes + (token != earlier)
            # A small number can come out the same twice from the start.
            if _differs_in_values(token, earlier) and _nearly_always(changed + 1, self.calls):
                latest[name] = token, changed
        first = self.first if self.first == texts else None
        noise = {name for name, (_, changes) in latest.items() if 2 * changes > self.calls}
        return Tags(self.calls + 1, latest, first), noise if first is None and len(noise) < len(arguments) else set()


def _differs_in_values(value: str, earlier: str) -> bool:
    """A small object of tags is compared token by token."""
    if not value.startswith("{"):
        return _is_another_value(value, earlier)
    pairs = zip_longest(_TOKEN.findall(value), _TOKEN.findall(earlier), fillvalue="")
    return all(token == known or _is_another_value(token, known) for token, known in pairs)


class Commentary(msgspec.Struct, array_like=True, frozen=True):
    """An argument in which the agent says why it makes each call, as many harnesses ask it to.

    It is a sentence in every call. So is a query or a message, but those bring news while all else stays the same.
    """

    # The arguments that may be it, or None before the first call.
    names: tuple[str, ...] | None = None
    # A hash of the latest call without them, and how often news has come with another such hash.
    rest: int = 0
    proofs: int = 0

    @property
    def name(self) -> str | None:
        return self.names[0] if self.names and self.proofs >= _PROOFS_OF_COMMENTARY else None

    def take(self, tool: str, arguments: dict[str, str], *, is_news: bool) -> "Commentary":
        if self.names == () or self.name:
            return self
        names = tuple(name for name in self.names or arguments if is_prose(arguments.get(name, ""), 4))[:_MAX_TAGS]
        if len(names) != 1:
            return Commentary(names)
        rest = hash_text(" ".join([tool, *(value for name, value in arguments.items() if name not in names)]))
        if is_news and rest == self.rest:
            return Commentary(())
        return Commentary(names, rest, self.proofs + (is_news and self.names is not None))


@lru_cache(maxsize=1024)
def untelling_names(names: tuple[str, ...]) -> frozenset[str]:
    """The arguments whose names say that they are nonces, or a comment on a command."""
    if len(names) == 1:
        return frozenset()
    comments = _COMMENT_NAMES if _COMMAND_NAMES.intersection(names) else ()
    # Beside an address, a request id only tags the call. Alone, it says what the call is about.
    nonces = _NONCE_OR_TRACE_NAMES if "url" in names else _NONCE_NAMES
    return frozenset(name for name in names if name in comments or nonces.fullmatch(name))
