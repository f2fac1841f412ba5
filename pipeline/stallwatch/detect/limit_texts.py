"""What agent frameworks say when a run hits their own limit. Many say it in an ordinary-looking answer."""

import re

_OPENINGS = (
    r"Maximum function call depth exceeded",
    r"Recursion limit of \d+ reached",  # LangGraph
    r"Sorry, need more steps to process this request",
    r"Model call limits exceeded",  # LangChain
    r"Tool call limit exceeded",
    r"Agent stopped due to (?:iteration limit|max iterations)",
    r"Max turns \(\d+\) exceeded",  # OpenAI Agents SDK
    r"The next (?:request|tool call\(s\)) would exceed the \w+_limit",  # Pydantic AI
    r"Exceeded the \w+_limit of",
    r"Tool '[^']+' exceeded max retries count",
    r"Reached maximum number of turns",  # Claude Code
    r"Maximum iterations reached",  # CrewAI
    r"Maximum number of (?:turns|messages) \d+ reached",  # AutoGen
    r"Token usage limit reached",
    r"Reached max steps",  # smolagents
    r"Max number of llm calls limit of",  # Google ADK
    r"Agent reached maximum (?:iteration|budget)",  # OpenHands
)
_ANY = "(?:" + "|".join(_OPENINGS) + r")[^\n]{0,160}"

# Anchored, because an agent that reads or discusses these messages has not hit a limit.
_AT_START = re.compile(
    r"\s{0,8}(?:\[[\w .-]{1,30}\] ?)?(?:[\w.]{1,80}+(?: error)?: ?){0,2}" + f"({_ANY})", re.IGNORECASE
)


def framework_limit(text: str, *, anywhere: bool = False) -> str | None:
    """The limit message that opens `text`, after at most an exception's name, or None."""
    if anywhere:
        return found[0] if (found := re.search(_ANY, text, re.IGNORECASE)) else None
    return found[1] if (found := _AT_START.match(text)) else None
