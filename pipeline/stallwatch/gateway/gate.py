"""Decides whether a model request goes on, and reports it and its response to the fleet.

Nudges and budgets of turns and calls are worked out from the request itself. A loop is halted only by the fleet's
order, so a paused agent is always one that somebody has been paged about, and an outage of ours halts nobody new.
"""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from cachetools import LRUCache, TTLCache
from msgspec.structs import replace

from stallwatch.client import MAX_CONTROLLED_SESSIONS, local_url
from stallwatch.config import Config
from stallwatch.config.alerting import PolicyConfig
from stallwatch.errors import StallwatchError
from stallwatch.events import UNKNOWN, Decision, Event, SessionEnd, SessionStart, ToolCall, Turn, fit_event
from stallwatch.events.privacy import Privacy
from stallwatch.events.records import POLICY
from stallwatch.events.text import NOTICE_PREFIX
from stallwatch.gateway.check import Checker, Remark, Review
from stallwatch.gateway.orders import SessionOrders
from stallwatch.gateway.sessions import Name, SessionNames
from stallwatch.gateway.steps import Trail, read_step
from stallwatch.guard.links import FLUSH_SECONDS, Address, ingest_token, link_to
from stallwatch.readers.loose import Deduplicator, fingerprint
from stallwatch.readers.messages import Message, ResponseUsage
from stallwatch.readers.text_calls import is_from_cline

# How long the request that completes a loop waits for the fleet to say what its policy is.
_ORDER_SECONDS = 3.0
# A session that has been quiet for longer asks the server for its orders again, which takes one round trip.
_LISTEN_SECONDS = 300.0
_CALLS_REMEMBERED = 10_000
_OUTPUT_ITEMS = ("function_call_output", "custom_tool_call_output")


class Request(NamedTuple):
    # The list in the request's field of this name.
    field: Literal["messages", "input"]
    items: Sequence[Any]
    # Who sent it, such as a key and an end user.
    caller: str = ""
    session_id: str | None = None
    task_type: str = UNKNOWN
    labels: Mapping[str, str] = {}
    # The model must answer with a call. The agent then ends with one too, and the gateway never hears of its result.
    must_call: bool = False


class RefusedRequestError(StallwatchError):
    def __init__(self, state: Literal["paused", "stopped"], session_id: str, reason: str) -> None:
        advice = " Send the request again once it has been resumed." if state == "paused" else ""
        super().__init__(f"stallwatch has {state} the session {session_id}: {reason}{advice}")
        self.state, self.session_id = state, session_id


@dataclass
class Admitted:
    """A request that has gone on, until its response comes."""

    request: Request
    name: Name
    trail: Trail
    # Its latest step's events, while they have not been sent.
    events: list[Event]
    # The `seq` of the response, which is set now because the next request may overtake the response's report.
    seq: int
    # Cline and its forks write calls in tags of their own, and every response of theirs is a call.
    is_cline: bool


@dataclass
class _Session:
    orders: SessionOrders
    is_announced: bool = False
    # The `seq` of the user's latest message.
    asked_seq: int = -1


class Gate:
    """Use it from one event loop."""

    def __init__(self, config: Config) -> None:
        self._config = config
        settings, server = config.gateway, config.server
        url = settings.url or os.environ.get("STALLWATCH_URL") or local_url(server.host, server.port)
        self._address, self._privacy = Address(url, ingest_token(config)), Privacy(settings.privacy)
        link_to(self._address)  # A bad URL is refused now.
        self._checker = Checker(replace(config, policy=PolicyConfig(stuck_in_loop="notify")))
        self._names, self._reported = SessionNames(), Deduplicator()
        self._sessions: TTLCache[str, _Session] = TTLCache(MAX_CONTROLLED_SESSIONS // 2, _LISTEN_SECONDS)
        self._calls: LRUCache[tuple[str, str], dict[str, Any]] = LRUCache(_CALLS_REMEMBERED)

    async def admit(self, request: Request) -> tuple[list[Any], Admitted]:
        """The items to send in place of the request's own. Raises `RefusedRequestError`, and may first hold it."""
        arrived_at, items = time.time(), self._judged_items(request)
        review = await self._review(request, items)
        name = Name(request.session_id) if request.session_id else self._names.of_request(request.caller, review)
        session = self._session(name)
        await session.orders.learn()
        admitted = self._take(request, name, review, session, arrived_at)
        if resumes := session.orders.record.resumes:
            review = await self._review(request, items, resumes)
        is_observed = self._config.policy.mode_of(request.task_type) == "observe"
        if review.begins_loop and not is_observed:
            await self._await_policy(session.orders)
        await self._obey(name.session_id, session, review.latest.key)
        if session.orders.record.resumes != resumes:
            review = await self._review(request, items, session.orders.record.resumes)
        if not (review.may_go_on or is_observed):
            self._report(name.session_id, admitted, [SessionEnd(session_id=UNKNOWN, outcome="budget_exhausted")])
            reason = review.verdict.message.removeprefix(f"{NOTICE_PREFIX} Stop here. ").partition(" Make no more")[0]
            raise RefusedRequestError("stopped", name.session_id, reason)
        added = len(items) - len(_without_prefill(request.items))
        remarks = (
            Remark(start - added, end - added, verdict)
            for start, end, verdict in review.remarks
            if verdict.reason == "order" or not is_observed
        )
        return with_remarks(request.items, remarks, "input_text" if request.field == "input" else "text"), admitted

    def record(self, admitted: Admitted, response: list[Message], usage: ResponseUsage, model: str | None) -> None:
        request, step = admitted.request, read_step(response, is_cline=admitted.is_cline)
        session_id = request.session_id or self._names.of_response(request.caller, admitted.name, admitted.trail, step)
        if admitted.name.is_provisional and step.call_id:
            self._session(Name(session_id, is_new=True))
        text = step.said_by("assistant")
        turn = Turn(
            session_id=UNKNOWN, role="assistant", text=text, model=model, calls=len(step.calls), **usage._asdict()
        )
        turn.dedup_key = f"{fingerprint(admitted.trail.response_key(step), text):016x}"
        events: list[Event] = [turn]
        if not step.calls:
            events.append(SessionEnd(session_id=UNKNOWN, outcome="completed", summary=text or None))
        elif request.must_call or admitted.is_cline:
            events.append(SessionEnd(session_id=UNKNOWN, outcome="suspended"))
        self._report(session_id, admitted, events)
        for call in (call for message in response for call in message.calls if request.field == "input"):
            item = {"type": "function_call", "call_id": call.call_id, "name": call.tool, "arguments": call.args}
            self._calls[request.caller, call.call_id or ""] = item

    def _judged_items(self, request: Request) -> list[Any]:
        """A request with `previous_response_id` has only results, so it is given their calls back."""
        items = _without_prefill(request.items)
        first = items[0] if request.field == "input" and items else None
        if not (isinstance(first, dict) and first.get("type") == "function_call_output"):
            return items
        call_ids = (str(item.get("call_id")) for item in items if isinstance(item, dict))
        return [*filter(None, (self._calls.get((request.caller, call_id)) for call_id in call_ids)), *items]

    async def _review(
        self, request: Request, items: list[Any], resumes: Mapping[str, Sequence[Decision]] | None = None
    ) -> Review:
        # A long conversation that is not cached would hold up the gateway's other requests.
        return await asyncio.to_thread(self._checker.review, items, request.task_type, resumes, request.field)

    def _session(self, name: Name) -> _Session:
        known = self._sessions.get(name.session_id)
        session = known or _Session(SessionOrders(link_to(self._address), name.session_id, is_new=name.is_new))
        self._sessions[name.session_id] = session
        return session

    def _take(self, request: Request, name: Name, review: Review, session: _Session, arrived_at: float) -> Admitted:
        """Report what followed the latest response, unless this is a retry or the session has no lasting name yet."""
        # No two processes can agree on a count, so `seq` is the time. The first is left for a `session_start`.
        seq, is_cline = int(arrived_at * 1e6) + 1, any(map(is_from_cline, review.latest.messages))
        admitted = Admitted(request._replace(items=()), name, review.trail, [], seq, is_cline)
        if not self._reported.is_duplicate((name.session_id, review.trail.path)):
            for event in review.latest.events:
                if isinstance(event, ToolCall) or event.role == "user":
                    key = f"{review.trail.path:016x}.{len(admitted.events)}"
                    admitted.events.append(replace(event, seq=admitted.seq, ts=arrived_at, dedup_key=key))
                    session.asked_seq = admitted.seq if isinstance(event, Turn) else session.asked_seq
                    admitted.seq += 1
        if admitted.events and not name.is_provisional:
            self._report(name.session_id, admitted, [])
        return admitted

    def _report(self, session_id: str, admitted: Admitted, later: list[Event]) -> None:
        for event in later:
            event.seq, event.ts, admitted.seq = admitted.seq, time.time(), admitted.seq + 1
        events, admitted.events = [*admitted.events, *later], []
        session, request = self._session(Name(session_id)), admitted.request
        if not session.is_announced:
            session.is_announced = True
            start = SessionStart(session_id=session_id, task_type=request.task_type, labels=dict(request.labels))
            start.seq, start.ts = (events[0].seq or 1) - 1, events[0].ts
            start.budget = self._config.detection.rules_for(request.task_type).budget
            start.nudges = self._config.policy.mode_of(request.task_type) != "observe"
            events.insert(0, start)
        for event in events:
            event.session_id = session_id
            link_to(self._address).emit(fit_event(self._privacy.outgoing(event)))

    async def _await_policy(self, orders: SessionOrders) -> None:
        if not orders.pending and await link_to(self._address).aflush(FLUSH_SECONDS):
            await orders.wait_for_another(None, _ORDER_SECONDS)

    async def _obey(self, session_id: str, session: _Session, step_key: str) -> None:
        orders, refuse_at = session.orders, time.monotonic() + self._config.gateway.pause_seconds
        while order := orders.pending:
            is_overtaken = order.by == POLICY and order.seq is not None and order.seq < session.asked_seq
            if order.action == "resume" or is_overtaken:
                return await orders.settle(order, step_key)
            orders.confirm(order)
            if order.action == "stop" or time.monotonic() >= refuse_at:
                reason = f"ordered by {order.by}" + (f" ({order.note})." if order.note else ".")
                raise RefusedRequestError("stopped" if order.action == "stop" else "paused", session_id, reason)
            await orders.wait_for_another(order, refuse_at - time.monotonic())
        return None


def _without_prefill(items: Sequence[Any]) -> list[Any]:
    """A request may end with the first words of the response that it asks for."""
    is_prefilled = items and isinstance(items[-1], dict) and items[-1].get("role") == "assistant"
    return list(items[:-1] if is_prefilled else items)


def with_remarks(items: Sequence[Any], remarks: Iterable[Remark], text_type: str) -> list[Any]:
    """A remark goes into its step's last tool result, or else its last user message. `items` is not changed.

    The client never sees a remark, so each later request gets all the earlier ones again, in the same places. To the
    provider the conversation then only grows, and its prompt cache and signed blocks stay valid.
    """
    written = list(items)
    for start, end, verdict in remarks:
        places = range(end - 1, max(start, 0) - 1, -1)
        for write in (_into_result, _into_user_message):
            changed = ((at, write(written[at], verdict.message, text_type)) for at in places)
            if found := next((each for each in changed if each[1]), None):
                written[found[0]] = found[1]
                break
    return written


def _into_result(item: Any, message: str, text_type: str) -> dict[str, Any] | None:
    if not isinstance(item, dict):
        return None
    if item.get("role") in ("tool", "function") or item.get("type") == "tool_result":
        return _appended(item, "content", message, text_type)
    if item.get("type") in _OUTPUT_ITEMS:
        return _appended(item, "output", message, text_type)
    blocks = item.get("content")
    if item.get("role") == "user" and isinstance(blocks, list):
        for at in reversed(range(len(blocks))):
            if block := _into_result(blocks[at], message, text_type):
                return {**item, "content": [*blocks[:at], block, *blocks[at + 1 :]]}
    return None


def _into_user_message(item: Any, message: str, text_type: str) -> dict[str, Any] | None:
    is_users = isinstance(item, dict) and item.get("role") == "user"
    return _appended(item, "content", message, text_type) if is_users else None


def _appended(item: dict[str, Any], field: str, message: str, text_type: str) -> dict[str, Any] | None:
    content = item.get(field) or ""
    if isinstance(content, list):
        return {**item, field: [*content, {"type": text_type, "text": message}]}
    return {**item, field: f"{content}\n\n{message}" if content else message} if isinstance(content, str) else None
