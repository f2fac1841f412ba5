"""Harnesses speak to the model in the user's role. That is not the user speaking."""

import re

from stallwatch.events.text import NOTICE_PREFIX

# Such as <system-reminder> or <environment_context>. People's own tags are mostly single words, like <task>.
_HARNESS_TAG = re.compile(r"\s*<[a-z]+(?:[-_ ][a-z]+)+[ >]")
_CLOSING_TAG = re.compile(r"</[a-z]+(?:[-_ ][a-z]+)+>\s*\Z")
_OPENINGS = (NOTICE_PREFIX, "# AGENTS.md instructions", "<skill>")
_TAIL_CHARS = 200


def is_injected(text: str) -> bool:
    is_wrapped = _HARNESS_TAG.match(text) and _CLOSING_TAG.search(text[-_TAIL_CHARS:])
    return bool(is_wrapped) or text.startswith(_OPENINGS)
