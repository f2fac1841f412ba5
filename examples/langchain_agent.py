"""A LangChain agent that loops. The model is scripted, so this runs with no key and no network."""

from itertools import count

from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from stallwatch import AgentPausedError, Budget, Guard
from stallwatch.adapters.langchain import GuardMiddleware


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        print(f"The model reads: {messages[-1].text}")
        return super()._generate(messages, *args, **options)


def adjust(row: int) -> str:
    """Adjust one row of the ledger."""
    return "The totals are unchanged."


replies = (AIMessage("", tool_calls=[{"name": "adjust", "args": {"row": 7}, "id": f"call_{n}"}]) for n in count())
agent = create_agent(ScriptedModel(messages=replies), [adjust], middleware=[GuardMiddleware()])

try:
    with Guard("reconcile", budget=Budget(turns=40)) as guard:
        agent.invoke({"messages": ["Reconcile the ledgers."]})
except AgentPausedError as pause:
    print(pause)

print(f"Outcome: {guard.outcome}")
