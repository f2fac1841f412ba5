"""What leaves the process: secrets, or all text, replaced by keyed digests, so that equal values stay equal."""

import functools
import hmac
import os
import re
from collections.abc import Iterable
from typing import Any, Literal

from msgspec.structs import replace

from stallwatch.errors import ConfigError
from stallwatch.events import Event, SessionStart, ToolCall, Turn
from stallwatch.events.limits import MAX_NAME_CHARS, MAX_TEXT_CHARS
from stallwatch.events.text import NOTICE_PREFIX, clip_text, digest_mark
from stallwatch.events.values import as_text

PrivacyMode = Literal["redact", "hash"]

KEY_VARIABLE = "STALLWATCH_DIGEST_KEY"

# Without the key, a short secret could be found by hashing guesses.
_PROCESS_KEY = os.urandom(32)

# Only the two ends of a long text are sent. Searching well past both finds any secret that the cut would split.
_SEARCHED_CHARS = 4 * MAX_TEXT_CHARS

# A page token is a cursor, and a reader wants to see it move.
_SECRET_WORD = (
    r"(?<!page)(?<!page_)(?<!next_)"
    r"(?:passw(?:or)?d|passphrase|secret|token|credentials?|authorization|(?:api|access|private|secret)[-_]?key)"
)
_SECRET_FIELD = rf"(?i)(?:{_SECRET_WORD}|cookie)$"
_ASSIGNMENT = (
    rf"(?i)(?:{_SECRET_WORD}\\?[\"']?[ \t]{{0,8}}[:=][ \t]{{0,8}}|--(?:password|token|api-key) )"
    r"(?!\\?[\"']?(?:\[digest |(?:bearer|basic) \[digest ))"
    r"(?:\\?\"([^\"\n]+?)\\?\"|'([^'\n]+)'|(?:token )?([^\s\"'&,;=][^\s\"'&,;]*))"
)

# A pattern runs only on text that has one of its hints in lower case, which is many times quicker.
# The group is the secret.
_PATTERNS = (
    (("private key",), r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----.*?(?:-----END [A-Z ]+-----|\Z))"),
    (("://",), r"://[^\s/:@]{0,200}:([^\s/]{1,200})@"),
    (("bearer ", "basic "), r"(?i:bearer|authorization[\"':= ]{1,5}basic) ([\w.~+/=-]{8,})"),
    (("cookie:",), r"(?i)cookie: ?([^\r\n\"']+)"),
    (("eyj",), r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"),
    (("sk-", "k_live_", "k_test_"), r"\b(sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{10,})"),
    (("akia", "asia", "aiza"), r"\b((?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,})"),
    (("ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_"), r"\b((?:gh[posur]|github_pat)_\w{20,})"),
    (("xox", "glpat-", "hf_", "npm_", "pypi-"), r"\b((?:xox[a-z]|glpat|pypi)-[\w-]{16,}|(?:hf|npm)_[A-Za-z0-9]{30,})"),
    (("hooks.slack.com",), r"hooks\.slack\.com/services/([\w/]+)"),
    (("passw", "passphrase", "secret", "token", "credential", "authorization", "key"), _ASSIGNMENT),
)
_HINTED = [(hint, pattern) for hints, pattern in _PATTERNS for hint in hints]

# On first use, so that an agent that reports nothing does not pay for them at import.
_compiled = functools.cache(re.compile)


class Privacy:
    def __init__(self, mode: PrivacyMode = "redact", secrets: Iterable[str] = (), key: bytes = _PROCESS_KEY) -> None:
        if mode not in ("redact", "hash"):
            raise ConfigError(f'`privacy` is "redact" or "hash", not {mode!r}')
        self._hide = self._hash if mode == "hash" else self._redact
        self._key = os.fsencode(os.environ.get(KEY_VARIABLE, "")) or key
        # The longest first, in case one holds another.
        self._known = sorted(filter(None, [secrets] if isinstance(secrets, str) else secrets), key=len, reverse=True)

    def outgoing(self, event: Event) -> Event:
        """A copy of the event that is fit to send."""
        if isinstance(event, ToolCall):
            return replace(event, args=self._hide(event.args), result=self._hide(event.result))
        if isinstance(event, Turn):
            return replace(event, text=self._hide(event.text), state=self._hide(event.state))
        if isinstance(event, SessionStart):
            labels = {name: clip_text(value, MAX_NAME_CHARS) for name, value in self._redact(event.labels).items()}
            return replace(event, labels=labels)
        return replace(event, summary=self._hide(event.summary))

    def _digest(self, text: str) -> str:
        return digest_mark(hmac.digest(self._key, text.encode(), "sha256").hex()[:16])

    def _hash(self, value: Any) -> Any:
        if value is None or value == "":
            return value
        text = as_text(value)
        if NOTICE_PREFIX in text:
            # Our own warnings must not make a repeat look new, and a blocked call must stay recognisable.
            text = "\n".join(line for line in text.split("\n") if not line.startswith(NOTICE_PREFIX))
            if not text.strip():
                return f"{NOTICE_PREFIX} This call was not run."
        return self._digest(text.strip())

    def _redact(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._redact_text(value)
        if isinstance(value, list):
            return [self._redact(item) for item in value]
        if isinstance(value, dict):
            return {self._redact_text(name): self._redact_field(name, item) for name, item in value.items()}
        return value

    def _redact_field(self, name: str, value: Any) -> Any:
        if value and value is not True and _compiled(_SECRET_FIELD).search(name[-40:]):
            return self._digest(as_text(value))
        return self._redact(value)

    def _redact_text(self, text: str) -> str:
        text = clip_text(text, _SEARCHED_CHARS)
        for secret in self._known:
            if secret in text:
                text = text.replace(secret, self._digest(secret))
        lowered = text.lower()
        for pattern in {pattern: None for hint, pattern in _HINTED if hint in lowered}:
            text = _compiled(pattern).sub(self._replace_group, text)
        return text

    def _replace_group(self, found: re.Match[str]) -> str:
        start, end = found.span(found.lastindex or 0)
        text = found.string
        return text[found.start() : start] + self._digest(text[start:end]) + text[end : found.end()]
