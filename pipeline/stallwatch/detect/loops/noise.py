"""Values that tell the agent nothing: known by their form or, among arguments, learned from the session."""

import re
from functools import lru_cache
from itertools import islice, zip_longest

import msgspec

from stallwatch.detect.loops.text import hash_text, is_prose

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

TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-.,:_][A-Za-z0-9]+)*|[^\W_A-Za-z0-9]+")
_SHORTEST_RECEIPT = 6

_NONCE_NAMES = re.compile(r"_+\w?|.*nonce|cache_?bust\w*|attempt|retry(?:_?count)?|idempotency.key", re.IGNORECASE)
_NONCE_OR_TRACE_NAMES = re.compile(rf"{_NONCE_NAMES.pattern}|(?:request|correlation|trace).?id", re.IGNORECASE)
_COMMENT_NAMES = frozenset({"description", "explanation", "justification", "reason", "thought"})
_COMMAND_NAMES = frozenset({"command", "cmd"})
_TAG = re.compile(r"[A-Za-z0-9_:+.-]{1,48}(?<!\.[a-z]{2})(?<!\.[a-z]{3})|\{[^{}]{1,160}\}|\[[a-z][^\[\]]{1,80}\]")
_DATE = re.compile(r"[\w ,./-]{6,24} \d\d?:\d\d:\d\d[\w +-]{0,9}")
_LABELLED_ID = re.compile(r"(?<!\S)([\w-]{2,24}=|--[\w-]{2,22} )([0-9a-f]{12,40}|[0-9a-f-]{36})(?!\S)")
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


def is_another_value(token: str, earlier: str) -> bool:
    """Two numbers or ids, or two strings of one length, as receipts are."""
    if _DIGIT.search(token) and _DIGIT.search(earlier):
        return abs(len(token) - len(earlier)) <= 5
    return len(token) == len(earlier) >= _SHORTEST_RECEIPT


def nearly_always(changes: int, chances: int) -> bool:
    """A coarse stamp comes out the same now and then."""
    return changes >= chances - chances // 4


class Tags(msgspec.Struct, array_like=True, frozen=True):
    """Arguments that every call so far has had, nearly each time with another number or id.

    An id inside a command goes by its label, such as `TRACE=` or `--run-id `.
    """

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
        tokens = {name: value for name, value in arguments.items() if len(name) <= 32 and _may_be_tag(value)}
        rest = " ".join([tool, *(value for name, value in arguments.items() if name not in tokens)])
        labelled = dict(_LABELLED_ID.findall(rest))
        tokens, texts = tokens | labelled, hash_text(_LABELLED_ID.sub("", rest) if labelled else rest)
        if not self.calls:
            return Tags(1, {name: (value, 0) for name, value in islice(tokens.items(), _MAX_TAGS)}, texts), set()
        latest = {}
        for name, (earlier, changes) in self.latest.items():
            token = tokens.get(name, "")
            changed = changes + (token != earlier)
            # A small number can come out the same twice from the start.
            if _differs_in_values(token, earlier) and nearly_always(changed + 1, self.calls):
                latest[name] = token, changed
        first = self.first if self.first == texts else None
        noise = {name for name, (_, changes) in latest.items() if 2 * changes > self.calls}
        return Tags(self.calls + 1, latest, first), noise if first is None and not noise >= arguments.keys() else set()


def _may_be_tag(value: str) -> bool:
    return bool(_TAG.fullmatch(value) or _DATE.fullmatch(value))


def without_labelled_ids(text: str, labels: set[str]) -> str:
    return _LABELLED_ID.sub(lambda found: "" if found[1] in labels else found[0], text).strip()


def _differs_in_values(value: str, earlier: str) -> bool:
    """A date, or a small object or list of tags, is compared token by token."""
    if value[:1] not in "{[" and " " not in value:
        return is_another_value(value, earlier)
    pairs = zip_longest(TOKEN.findall(value), TOKEN.findall(earlier), fillvalue="")
    return all(token == known or is_another_value(token, known) for token, known in pairs)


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
