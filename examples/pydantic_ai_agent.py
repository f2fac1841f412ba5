"""A Pydantic AI agent that loops. The model is scripted, so this runs with no key and no network."""

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from stallwatch import AgentPausedError, Budget, Guard
from stallwatch.adapters.pydantic_ai import GuardCapability


def scripted_model(messages, info) -> ModelResponse:
    print(f"The model reads: {messages[-1].parts[-1].content}")
    return ModelResponse([ToolCallPart("adjust", {"row": 7})])


def adjust(row: int) -> str:
    """Adjust one row of the ledger."""
    return "The totals are unchanged."


agent = Agent(FunctionModel(scripted_model), tools=[adjust], capabilities=[GuardCapability()])

try:
    with Guard("reconcile", budget=Budget(turns=40)) as guard:
        agent.run_sync("Reconcile the ledgers.")
except AgentPausedError as pause:
    print(pause)

print(f"Outcome: {guard.outcome}")
