"""The same scripted agent in each real framework.

A policy is the model: it gets `heard`, one text for each request so far with what was new in it, and returns an
answer, or the arguments of one or more calls of the tool `adjust`.
"""

import asyncio
import inspect
import itertools
import json
import os

# Set before the imports, so that no framework uploads traces.
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", OPENAI_AGENTS_DISABLE_TRACING="1")

import agents
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage, UsageLimits

from stallwatch.adapters.langchain import GuardMiddleware
from stallwatch.adapters.openai_agents import run_guarded
from stallwatch.adapters.pydantic_ai import GuardCapability

PROMPT = "Reconcile the ledgers."

_call_ids = (f"call_{number}" for number in itertools.count())


class Brain:
    def __init__(self, policy):
        self.policy, self.heard, self._read = policy, [], 0

    def reply(self, told, instructions=""):
        self.heard.append("\n".join([*told[self._read :], *filter(None, [instructions])]))
        self._read = len(told)
        reply = self.policy(self.heard)
        return [reply] if isinstance(reply, dict) else reply


def as_async(tool):
    async def adjust(row: int):
        """Adjust a row."""
        result = tool(row)
        return await result if inspect.isawaitable(result) else result

    return adjust


def langchain_model(brain):
    class Scripted(BaseChatModel):
        _llm_type = property(lambda self: "scripted")

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            reply = brain.reply([message.text for message in messages if not isinstance(message, AIMessage)])
            text, calls = (reply, []) if isinstance(reply, str) else ("", reply)
            message = AIMessage(
                text,
                tool_calls=[{"name": "adjust", "args": args, "id": next(_call_ids)} for args in calls],
                usage_metadata={"input_tokens": 90, "output_tokens": 10, "total_tokens": 100},
            )
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Scripted()


def langchain_tool(tool):
    return StructuredTool.from_function(
        lambda row: tool(row), coroutine=as_async(tool), name="adjust", description="Adjust a row."
    )


def langchain_agent(brain, tool, before=(), after=(), **options):
    middleware = [*before, GuardMiddleware(), *after]
    return create_agent(langchain_model(brain), [langchain_tool(tool)], middleware=middleware, **options)


def run_langchain(brain, tool, limit=50):
    state = langchain_agent(brain, tool).invoke({"messages": [PROMPT]}, {"recursion_limit": 2 * limit})
    return state["messages"][-1].text


def run_langchain_async(brain, tool, limit=50):
    run = langchain_agent(brain, tool).ainvoke({"messages": [PROMPT]}, {"recursion_limit": 2 * limit})
    return asyncio.run(run)["messages"][-1].text


def openai_model(brain, tool_name=lambda args: "adjust"):
    def respond(call):
        told = [
            item.get("output") or item["content"]
            for item in call.input
            if "output" in item or item.get("role") == "user"
        ]
        reply = brain.reply(
            [text if isinstance(text, str) else json.dumps(text) for text in told], call.system_instructions
        )
        if isinstance(reply, str):
            return [assistant_message(reply)]
        return [function_call(tool_name(args), args, call_id=next(_call_ids)) for args in reply]

    usage = agents.Usage(requests=1, input_tokens=90, output_tokens=10, total_tokens=100)
    return ScriptedModel([ModelStep.respond(respond) for _ in range(60)], default_usage=usage)


def openai_agent(brain, tool, **options):
    return agents.Agent("clerk", model=openai_model(brain), tools=[agents.function_tool(as_async(tool))], **options)


def run_openai_agents(brain, tool, limit=50):
    return asyncio.run(run_guarded(openai_agent(brain, tool), PROMPT, max_turns=limit)).final_output


def pydantic_agent(brain, tool, **options):
    def respond(messages, info):
        parts = [part for message in messages if message.kind == "request" for part in message.parts]
        reply = brain.reply([str(part.content) for part in parts])
        parts = [TextPart(reply)] if isinstance(reply, str) else [ToolCallPart("adjust", args) for args in reply]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=90, output_tokens=10))

    return pydantic_ai.Agent(
        FunctionModel(respond), tools=[as_async(tool)], capabilities=[GuardCapability()], **options
    )


def run_pydantic_ai(brain, tool, limit=50):
    return asyncio.run(pydantic_agent(brain, tool).run(PROMPT, usage_limits=UsageLimits(request_limit=limit))).output


FRAMEWORKS = [run_langchain, run_langchain_async, run_openai_agents, run_pydantic_ai]
