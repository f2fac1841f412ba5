"""An OpenAI Agents SDK agent that loops. The model is scripted, so this runs with no key and no network."""

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, function_call

from stallwatch import AgentPausedError, Budget, Guard
from stallwatch.adapters.openai_agents import guard_agent

set_tracing_disabled(True)


@function_tool
def adjust(row: int) -> str:
    """Adjust one row of the ledger."""
    return "The totals are unchanged."


model = ScriptedModel([function_call("adjust", {"row": 7}, call_id=f"call_{n}")] for n in range(10))
agent = guard_agent(Agent("clerk", model=model, tools=[adjust]))

try:
    with Guard("reconcile", budget=Budget(turns=40)) as guard:
        Runner.run_sync(agent, "Reconcile the ledgers.")
except AgentPausedError as pause:
    for call in model.calls[1:]:
        print(f"The model read: {call.input[-1]['output']}")
    print(pause)

print(f"Outcome: {guard.outcome}")
