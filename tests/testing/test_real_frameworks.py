"""The first-message check on each framework's own result and its own limit, with scripted models."""

from itertools import count

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from stallwatch.testing import check_first_message


def load_profile() -> str:
    """Read the profile."""
    return "nothing yet"


def save_profile() -> str:
    """Write the profile."""
    return "saved"


class ChatModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def langchain_agent(calls):
    ids = count()
    script = [AIMessage("", tool_calls=[{"name": name, "args": {}, "id": str(next(ids))}]) for name in calls]
    agent = create_agent(ChatModel(messages=iter([*script, AIMessage("Hello!")])), [load_profile, save_profile])
    return lambda: agent.invoke({"messages": [("system", "Greet the user.")]}, {"recursion_limit": 10})


def openai_agent(calls):
    agents.set_tracing_disabled(True)
    script = [[function_call(name, {}, call_id=str(index))] for index, name in enumerate(calls)]
    tools = [agents.function_tool(load_profile), agents.function_tool(save_profile)]
    agent = agents.Agent(name="coach", model=ScriptedModel([*script, [assistant_message("Hello!")]]), tools=tools)
    return lambda: agents.Runner.run(agent, "Greet the user.", max_turns=5)


def pydantic_agent(calls):
    parts = iter([*(ToolCallPart(name, {}) for name in calls), TextPart("Hello!")])
    model = FunctionModel(lambda messages, info: ModelResponse(parts=[next(parts)]))
    agent = pydantic_ai.Agent(model, tools=[load_profile, save_profile])
    return lambda: agent.run("Greet the user.", usage_limits=pydantic_ai.UsageLimits(request_limit=5))


@pytest.mark.parametrize("build", [langchain_agent, openai_agent, pydantic_agent])
def test_a_greeting_passes_while_saving_and_looping_fail(build):
    assert "Hello!" in str(check_first_message(build(["load_profile"])))
    with pytest.raises(AssertionError, match=r"spoken: save_profile$"):
        check_first_message(build(["load_profile", "save_profile"]))
    with pytest.raises(AssertionError, match="ended in a loop error"):
        check_first_message(build(["load_profile"] * 20))
