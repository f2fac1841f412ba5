import asyncio
import copy
import threading
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from stallwatch.errors import OverloadedError, UnreachableError
from stallwatch.events import Budget
from stallwatch.serve import embedded
from tests.support.script import Script
from tests.support.traffic import core_verdict, looping, restarting_conversation, working


@contextmanager
def failing(owner, method):
    def refuse(*_):
        raise UnreachableError("the disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, refuse)
        yield


def crash(service):
    """What is only in memory is never stored."""
    service.pipeline.flush = lambda: asyncio.sleep(0)


def kinds(service):
    return [(alert.session_id, alert.kind) for alert in service.backends.store.alerts()]


async def test_a_loop_that_spans_a_crash_is_paged_at_the_same_event(start):
    calm, crashed = looping(Script("calm")), looping(Script("crashed"))
    async with start() as service:
        await service.pipeline.accept(calm.events + crashed.events[:5])
        crash(service)
    async with start() as service:
        await service.pipeline.accept(crashed.events[5:])
        seqs = {alert.session_id: alert.seq for alert in service.backends.store.alerts()}
    assert seqs == {"calm": 8, "crashed": 8}


@pytest.mark.parametrize(("replay", "control"), [(None, "paused"), ("quiet", "running")])
async def test_an_alert_survives_a_crash_between_storing_its_event_and_routing_it(start, replay, control):
    async with start() as service:
        with failing(service.backends.router, "submit"):
            await service.pipeline.accept(looping(Script()).events, replay=replay)
            with pytest.raises(UnreachableError):
                await service.pipeline.flush()
        assert (kinds(service), service.backends.store.session("s1")) == ([], None)
        crash(service)
    async with start() as service:
        await service.pipeline.recover()
        assert kinds(service) == [("s1", "stuck_in_loop")]
        assert service.backends.router.control("s1").control == control


async def test_a_refused_upload_can_be_sent_again_even_without_seq(start):
    events = [replace(event, seq=None, ts=None) for event in working(Script(), 3).events]
    async with start() as service:
        await service.pipeline.accept(events[:3])
        with failing(service.backends.store, "insert_received"), pytest.raises(UnreachableError):
            await service.pipeline.accept(copy.deepcopy(events[3:]))
        assert service.backends.monitor.snapshot().problems == {"store": "the disk is full"}
    async with start() as service:
        await service.pipeline.accept(events[3:])
        assert [event.seq for event in service.backends.store.session_events("s1")] == list(range(7))


async def test_a_late_copy_of_an_ended_session_changes_nothing(start):
    script = looping(Script()).end("error")
    async with start() as service:
        await service.pipeline.accept(script.events)
        await service.pipeline.flush()
        before = service.backends.store.session("s1")
        await service.pipeline.accept(script.events[1:-1])
        await service.pipeline.flush()
        assert replace(service.backends.store.session("s1"), revision=before.revision) == before
        assert kinds(service) == [("s1", "stuck_in_loop")]
        assert service.backends.monitor.current.sessions_tracked == 0


async def test_an_upload_out_of_order_is_judged_in_order(start):
    async with start() as service:
        await service.pipeline.accept(looping(Script()).events[::-1])
        assert [alert.seq for alert in service.backends.store.alerts()] == [8]


async def test_a_resume_with_more_budget_outlives_a_crash(start, clock):
    script = working(Script(budget=Budget(turns=3)), 4)
    sent = len(script.events)
    async with start() as service:
        await service.pipeline.accept(script.events)
        clock.now += 1
        await service.backends.router.decide("s1", "resume", by="ana", extra_budget=Budget(turns=5))
        crash(service)
    clock.now += 1
    async with start() as service:
        await service.pipeline.accept(working(script, 3).events[sent:])
        assert kinds(service) == [("s1", "budget_exhausted")]
        await service.pipeline.accept(working(script, 3).events[sent:])
        assert kinds(service) == [("s1", "budget_exhausted")] * 2


async def test_silence_counts_from_the_restart_and_never_for_replayed_sessions(start, clock):
    async with start() as service:
        await service.pipeline.accept(working(Script("live"), 2).events)
        await service.pipeline.accept(working(Script("replayed"), 2).events, replay="notify")
    clock.now += 7200
    async with start() as service:
        await service.pipeline.recover()
        await service.pipeline.tick()
        assert kinds(service) == []
        clock.now += 1800
        await service.pipeline.tick()
        assert kinds(service) == [("live", "timed_out")]


async def test_an_agent_that_is_being_turned_away_is_not_called_silent(start, clock):
    script = working(Script(), 3)
    async with start() as service:
        await service.pipeline.accept(script.events[:5])
        clock.now += 3600
        with failing(service.backends.store, "insert_received"), pytest.raises(UnreachableError):
            await service.pipeline.accept(script.events[5:])
        await service.pipeline.tick()
        assert kinds(service) == []


async def test_a_full_queue_refuses_at_once(start, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_WAITING_EVENTS", 10)
    async with start() as service:
        uploads = [service.pipeline.accept(working(Script(f"s{n}"), 3).events) for n in range(3)]
        outcomes = await asyncio.gather(*uploads, return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [type(None), type(None), OverloadedError]
        assert service.backends.store.session_events("s2") == []


async def test_a_session_set_aside_for_room_is_still_judged_whole(start, clock, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_SESSIONS_IN_MEMORY", 10)
    first = looping(Script("first"))
    async with start() as service:
        await service.pipeline.accept(first.events[:5])
        clock.now += 1
        await service.pipeline.accept([Script(f"s{number}").events[0] for number in range(20)])
        await service.pipeline.flush()
        assert service.backends.monitor.current.sessions_tracked == 9
        await service.pipeline.accept(first.events[5:])
        assert [alert.seq for alert in service.backends.store.alerts()] == [8]


async def test_an_event_that_breaks_detection_is_a_dead_letter_and_stops_nothing(start, monkeypatch):
    record = embedded.Detector.observe

    def observe(detector, state, event, *rest, **named):
        assert event.session_id != "cursed", "a fault in a detector"
        return record(detector, state, event, *rest, **named)

    monkeypatch.setattr(embedded.Detector, "observe", observe)
    async with start() as service:
        await service.pipeline.accept(Script("cursed").events + looping(Script()).events)
        (letter,) = service.backends.store.query("SELECT place, reason FROM dead_letters")
    assert letter["place"] == "cursed#0"
    assert "a fault in a detector" in letter["reason"]
    async with start() as service:
        await service.pipeline.recover()
        assert kinds(service) == [("s1", "stuck_in_loop")]


@pytest.mark.parametrize("upload_size", [1, 5, 100])
async def test_requests_that_begin_seq_again_are_stored_and_judged_across_a_crash(start, upload_size):
    events = restarting_conversation("chat")
    expected, _ = core_verdict(events)
    for part in (events[:10], events[10:], events):
        async with start() as service:
            for first in range(0, len(part), upload_size):
                await service.pipeline.accept(copy.deepcopy(part[first : first + upload_size]))
            crash(service)
    async with start() as service:
        await service.pipeline.recover()
        await service.pipeline.flush()
        store = service.backends.store
        assert [each.ts for each in store.session_events("chat")] == [each.ts for each in events]
        assert [alert.alert_id for alert in store.alerts()] == list(expected) != []
        assert store.session("chat").events == len(events)


async def test_new_sessions_are_served_while_an_old_one_is_rebuilt(start, monkeypatch):
    old = looping(Script("old"))
    async with start() as service:
        await service.pipeline.accept(old.events[:5])
    is_rebuilding, may_finish, rebuild = threading.Event(), threading.Event(), embedded.rebuild

    def rebuild_slowly(backends, detector, session_ids):
        if "old" in session_ids:
            is_rebuilding.set()
            assert may_finish.wait(60)
        return rebuild(backends, detector, session_ids)

    monkeypatch.setattr(embedded, "rebuild", rebuild_slowly)
    async with start() as service:
        recovery = asyncio.create_task(service.pipeline.recover())
        assert await asyncio.to_thread(is_rebuilding.wait, 60)
        upload = asyncio.create_task(service.pipeline.accept(old.events[5:]))
        await service.pipeline.accept(looping(Script("new")).events)
        assert kinds(service) == [("new", "stuck_in_loop")]
        may_finish.set()
        await asyncio.gather(recovery, upload)
        assert [alert.seq for alert in service.backends.store.alerts()] == [8, 8]
