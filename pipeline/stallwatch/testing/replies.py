"""Finds the text and the tool calls in whatever an agent returned, without importing its framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

# The `type`, `role` or `part_kind` by which chat APIs and frameworks mark a call, and what the model was given.
_CALLS = frozenset({"function", "function_call", "custom_tool_call", "mcp_call", "tool_use", "tool_call", "tool-call"})
_INPUTS = frozenset({"system", "developer", "user", "human", "system-prompt", "user-prompt"})
_TEXT_FIELDS = ("content", "text", "output", "result")
_NESTING_FIELDS = ("messages", "choices", "message", "parts", "tool_calls", *_TEXT_FIELDS)
# Methods that give a run's history, in the OpenAI Agents SDK and in Pydantic AI.
_HISTORY_METHODS = ("to_input_list", "all_messages")


@dataclass
class Reply:
    texts: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)


def read_reply(returned: object) -> Reply:
    match returned:
        case (str(text), list() | tuple() as tools) if all(isinstance(tool, str) for tool in tools):
            return Reply([text], list(tools))
    history = next((getattr(returned, name)() for name in _HISTORY_METHODS if hasattr(returned, name)), returned)
    reply = Reply()
    _collect(msgspec.to_builtins(history, enc_hook=plain_data), reply)
    return reply


def plain_data(value: Any) -> object:
    """An encoding hook for the objects in a framework's messages."""
    return value.model_dump() if hasattr(value, "model_dump") else getattr(value, "__dict__", None)


def _collect(data: object, reply: Reply) -> None:
    if isinstance(data, str):
        reply.texts.append(data)
    elif isinstance(data, list | tuple):
        for item in data:
            _collect(item, reply)
    elif isinstance(data, Mapping):
        marks = {str(data.get(key)) for key in ("type", "role", "part_kind")}
        if marks & _CALLS or "function" in data:
            call = data.get("function") or data
            reply.tools.append(str(call.get("name") or call.get("tool_name") or call.get("tool")))
        elif not marks & _INPUTS:
            _collect([data.get(key) for key in _NESTING_FIELDS], reply)
