"""OpenHands: `StuckDetector.is_stuck` after every model response and its calls, where its run loop asks.

The detector reads a real `ConversationState`, kept in memory. Making and appending the events is not timed, and nor is
the run loop's second question, whether to nudge. A failed call is an observation with `is_error`, as OpenHands' own
tools report it.
"""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from openhands.sdk import LLM, Action, Agent, LocalWorkspace, Message, Observation, TextContent
from openhands.sdk.conversation.state import ConversationState
from openhands.sdk.conversation.stuck_detector import StuckDetector
from openhands.sdk.event import ActionEvent, Event, MessageEvent, ObservationEvent
from openhands.sdk.io import InMemoryFileStore
from openhands.sdk.llm import MessageToolCall

from benchmarks.peer_drivers.sessions import RawEvent, Stopwatch, result_text

# A state must have an agent. Its model is never called.
_AGENT = Agent(llm=LLM(model="gpt-4o"), tools=[])


class RecordedAction(Action):
    args: Any


class RecordedObservation(Observation):
    pass


def alarms(events: list[RawEvent], stopwatch: Stopwatch) -> Iterator[int]:
    for agent in {event.get("agent") for event in events if event["type"] == "tool_call" or _is_response(event)}:
        state = ConversationState.create(
            uuid.uuid4(), _AGENT, LocalWorkspace(working_dir="."), file_store=InMemoryFileStore()
        )
        detector = StuckDetector(state)
        # While the state is held, as in the run loop, it is not saved after every event.
        with state:
            for step in _steps(events, agent):
                is_own = step[0].get("agent") == agent and step[0].get("role") != "user"
                for event in _own_events(step) if is_own else [_message("user", "user", step[0])]:
                    state.append_event(event)
                if is_own:
                    with stopwatch:
                        is_stuck = detector.is_stuck()
                    if is_stuck:
                        yield step[-1]["seq"]


def _steps(events: list[RawEvent], agent: str | None) -> list[list[RawEvent]]:
    """One agent's conversation: each response with its calls, and each message to it.

    Another agent's turn between two plain replies is such a message, or a dialogue would count as a monologue.
    """
    steps: list[list[RawEvent]] = []
    for event in events:
        last = steps[-1] if steps else [{}]
        in_response = _is_response(last[0]) and last[0].get("agent") == agent
        if event["type"] == "tool_call" and event.get("agent") == agent:
            if in_response:
                last.append(event)
            else:
                steps.append([event])
        elif event["type"] == "turn":
            is_for_agent = event.get("agent") == agent or (event["role"] == "user" and event.get("agent") is None)
            if is_for_agent or (in_response and len(last) == 1):
                steps.append([event])
    return steps


def _own_events(step: list[RawEvent]) -> list[Event]:
    calls = [event for event in step if event["type"] == "tool_call"]
    if not calls:
        return [_message("agent", "assistant", step[0])]
    # OpenHands attaches a response's text to its first call only.
    actions = [_action(call, step[0].get("text") if call is calls[0] else None, step[0]["seq"]) for call in calls]
    return [*actions, *map(_observation, calls, actions)]


def _message(source: str, role: str, turn: RawEvent) -> MessageEvent:
    return MessageEvent(
        source=source, llm_message=Message(role=role, content=[TextContent(text=turn.get("text") or "")])
    )


def _action(call: RawEvent, thought: str | None, response_seq: int) -> ActionEvent:
    call_id, args = str(call["seq"]), call.get("args", _unknown(call))
    return ActionEvent(
        thought=[TextContent(text=thought)] if thought else [],
        action=RecordedAction(args=args),
        tool_name=call["tool"],
        tool_call_id=call_id,
        tool_call=MessageToolCall(id=call_id, name=call["tool"], arguments=json.dumps(args), origin="completion"),
        llm_response_id=str(response_seq),
    )


def _observation(call: RawEvent, action: ActionEvent) -> ObservationEvent:
    text = result_text(call)
    observation = RecordedObservation.from_text(
        _unknown(call) if text is None else text, is_error=call.get("status", "ok") != "ok"
    )
    return ObservationEvent(
        observation=observation, action_id=action.id, tool_name=action.tool_name, tool_call_id=action.tool_call_id
    )


def _unknown(call: RawEvent) -> str:
    """What the log left out must not look like a repeat."""
    return f"unknown {call['seq']}"


def _is_response(event: RawEvent) -> bool:
    return event.get("role") == "assistant"
