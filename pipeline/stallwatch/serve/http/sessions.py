"""The routes that list sessions, read one with its events, hand out their history, and delete one."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, structs

from stallwatch.events import Alert, Decision, Event, SessionSummary
from stallwatch.events.limits import MAX_SEQ
from stallwatch.metrics import listing
from stallwatch.routing.records import Control, ControlState, Enforcement
from stallwatch.serve.http.access import allow
from stallwatch.serve.http.app import CLOCK, PIPELINE, ROUTER, RefusedError, json_reply, read_query, with_store
from stallwatch.serve.http.filters import FilterQuery, filter_from_query
from stallwatch.serve.http.openapi import describe
from stallwatch.store import Store
from stallwatch.store.history import Cursor, Page, Part, read_page

routes = web.RouteTableDef()

_SESSION = "/v1/sessions/{id:[^/]+}"

NextPage = Annotated[str | None, Meta(description="The address of the next page, or null on the last.")]


class _SessionQuery(FilterQuery):
    state: Literal["open", "stuck", "looped", "false_alarm", "exhausted"] | None = None
    order: Literal["latest", "turns", "cost", "waste"] = "latest"
    id: Annotated[str | None, Meta(description="A part of the session's id.")] = None
    tool: Annotated[str | None, Meta(description="Sessions that looped on this tool.")] = None
    signature: Annotated[str | None, Meta(description="Sessions that had this loop.")] = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0


class _EventQuery(msgspec.Struct):
    from_seq: Annotated[int, Meta(ge=0, le=MAX_SEQ, description="A P1's loop begins at `evidence.onset_seq`.")] = 0
    limit: Annotated[int, Meta(ge=1, le=5000)] = 1000


class Session(SessionSummary, kw_only=True):
    """A session's summary, and the order in force. Until its first summary is stored, it has only its id."""

    revision: int = 0
    started_at: float | None = None  # type: ignore[assignment]
    last_event_at: float | None = None  # type: ignore[assignment]
    control: ControlState
    decision: Decision | None
    # As in `Control`.
    confirmed: bool
    enforced: bool
    enforcement: Enforcement | None


class SessionDetail(Session, kw_only=True):
    alerts: list[Alert]


class SessionPage(msgspec.Struct):
    sessions: list[Session]
    next: NextPage


class EventPage(msgspec.Struct):
    events: list[Event]
    next: NextPage


class Deleted(msgspec.Struct):
    deleted: str


@routes.get("/v1/sessions")
@allow("viewer", limited=True)
@describe(query=_SessionQuery, reply=SessionPage)
async def list_sessions(request: web.Request) -> web.Response:
    """List sessions, the latest first unless `order` says otherwise.

    `state=stuck` gives the open sessions that are looping or paused now.
    """
    query, where, router = read_query(request, _SessionQuery), filter_from_query(request), request.app[ROUTER]
    search = {name: text for name in listing.SEARCHES if (text := getattr(query, name))}
    held = await asyncio.to_thread(router.held) if query.state == "stuck" else {}
    view = listing.View(query.state or "", query.order, search, query.offset)
    found = await with_store(request, listing.find_summaries, where, held, view, query.limit + 1)
    page = found[: query.limit]
    controls = await asyncio.to_thread(router.controls, [one.session_id for one in page])
    following = None
    if len(found) > query.limit:
        # The times are fixed, so that sessions which start meanwhile do not push the same ones onto the next page.
        is_live = where.until is None or where.until > request.app[CLOCK]()
        until = page[0].started_at + 0.001 if is_live and query.order == "latest" and not query.offset else where.until
        bounds = {name: f"{at:.3f}" for name, at in (("since", where.since), ("until", until)) if at}
        following = str(request.rel_url.update_query({**bounds, "offset": query.offset + query.limit}))
    return json_reply(
        {"sessions": [_fields(one, controls.get(one.session_id) or Control()) for one in page], "next": following}
    )


@routes.get(_SESSION)
@allow("viewer", limited=True)
@describe(reply=SessionDetail)
async def get_session(request: web.Request) -> web.Response:
    """Read a session's summary, its loops, its alerts and the order in force."""
    session_id = request.match_info["id"]
    summary = await with_store(request, Store.session, session_id)
    alerts = await with_store(request, Store.alerts, session_id=session_id)
    control = await asyncio.to_thread(request.app[ROUTER].control, session_id)
    # With workers, a page can come some seconds before the session's first summary.
    if not (summary or alerts or control.decision):
        raise _unknown(session_id)
    return json_reply({"session_id": session_id, **_fields(summary, control), "alerts": alerts})


@routes.get(f"{_SESSION}/events")
@allow("viewer", limited=True)
@describe(query=_EventQuery, reply=EventPage)
async def list_events(request: web.Request) -> web.Response:
    """Read a session's transcript, in order of `seq`."""
    session_id, query = request.match_info["id"], read_query(request, _EventQuery)
    events = await with_store(request, Store.session_events, session_id, from_seq=query.from_seq, limit=query.limit + 1)
    if not events and not await with_store(request, Store.session, session_id):
        raise _unknown(session_id)
    following = request.rel_url.update_query(from_seq=events.pop().seq or 0) if len(events) > query.limit else None
    return json_reply(EventPage(events, str(following) if following else None))


@routes.delete(_SESSION)
@allow(limited=True)
@describe(reply=Deleted)
async def delete_session(request: web.Request) -> web.Response:
    """Erase a session from detection, the router and the store."""
    session_id = request.match_info["id"]
    if not await request.app[PIPELINE].delete_session(session_id):
        raise _unknown(session_id)
    return json_reply(Deleted(session_id))


def _fields(summary: SessionSummary | None, control: Control) -> dict[str, Any]:
    return (structs.asdict(summary) if summary else {}) | structs.asdict(control)


def _unknown(session_id: str) -> RefusedError:
    return RefusedError(404, f"there is no session {session_id[:200]!r}")


class HistoryQuery(FilterQuery):
    """`session_id` and `arrival` are those of the previous page's `next`."""

    part: Part = "all"
    session_id: str = ""
    arrival: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0


@routes.get("/v1/history")
@allow("viewer", limited=True)
@describe(query=HistoryQuery, reply=Page)
async def get_history(request: web.Request) -> web.Response:
    """A page of sessions with their alerts, orders and events, as detection was given them."""
    # `backtest`, `propose` and `calibrate` judge these in their own process. So they delay no alert, and the server
    # never loads the code that a config under trial may name.
    query = read_query(request, HistoryQuery)
    where, cursor = filter_from_query(request), Cursor(query.session_id, query.arrival)
    return json_reply(await with_store(request, read_page, where, query.part, cursor, request.app[ROUTER].decisions))
