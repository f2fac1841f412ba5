"""Hearing and confirming orders, for many guards at once."""

import json

import pytest

from stallwatch import Budget, Guard
from stallwatch.guard import orders
from tests.guard.test_reporting import becomes, run_program
from tests.support.commands import eventually
from tests.support.fleet_stub import close_links

MANY_GUARDS = """
import asyncio, os, threading
from stallwatch import Guard, load_config

config = load_config(overrides={{"kafka.topic_prefix": {prefix!r}}})
files_before, threads, files = len(os.listdir("/dev/fd")), [], []

async def request(number, all_open):
    async with Guard(session_id=f"chat-{{number}}", config=config, {address}) as guard:
        guard.tool_call("read", {{"row": number}}, "a row")
        await all_open.wait()

async def main():
    all_open = asyncio.Barrier(500)
    requests = asyncio.gather(*(request(number, all_open) for number in range(500)))
    while not requests.done():
        threads.append(threading.active_count() - 1)
        files.append(len(os.listdir("/dev/fd")) - files_before)
        await asyncio.wait([requests], timeout=0.02)
    await requests

asyncio.run(main())
print([max(threads), max(files)])
"""


@pytest.mark.parametrize("transport", ["url", "kafka"])
def test_500_guards_share_a_few_threads_and_files(request, transport):
    if transport == "kafka":
        fleet = request.getfixturevalue("kafka_fleet")
        code = MANY_GUARDS.format(prefix=fleet.config.topic_prefix, address=f"kafka={fleet.config.servers!r}")
        count_events = lambda: len(fleet.values(fleet.topics.events))  # noqa: E731
    else:
        stub = request.getfixturevalue("fleet_stub")
        code = MANY_GUARDS.format(prefix="unused", address=f"url={stub.url!r}")
        count_events = lambda: len(stub.events)  # noqa: E731
    threads, files = json.loads(run_program(code).stdout)
    assert (threads <= 10, files <= 30, count_events()) == (True, True, 1500), (threads, files)


def test_a_guard_given_an_id_learns_its_state_before_its_first_verdict(fleet_stub):
    fleet_stub.order("chat", "stop")
    assert Guard(session_id="chat", url=fleet_stub.url).before_call("refund").action == "stop"


@pytest.mark.parametrize("status", [None, 503])
def test_it_goes_on_without_an_answer_and_obeys_a_late_one(fleet_stub, monkeypatch, status):
    monkeypatch.setattr(orders.Listener, "learn_seconds", 0.05 if status is None else 600)
    fleet_stub.status = status
    fleet_stub.order("chat", "stop")
    guard = Guard(session_id="chat", url=fleet_stub.url)
    assert guard.before_call("refund").action == "continue"
    fleet_stub.set_status(200)
    becomes(guard, "stop")


def test_a_session_that_joins_during_the_long_poll_is_heard(fleet_stub, monkeypatch):
    monkeypatch.setattr(orders, "_POLL_SECONDS", 600)
    first = Guard(url=fleet_stub.url)
    eventually(lambda: first._session._link._listener._polled)
    second = Guard(url=fleet_stub.url)
    fleet_stub.order(second.session_id, "pause")
    becomes(second, "pause")
    assert first.before_turn().action == "continue"


def test_two_guards_on_one_id_both_obey_and_share_no_seq(fleet_stub):
    guards = [Guard(session_id="chat", url=fleet_stub.url) for _ in range(2)]
    for row in range(600):
        guards[row % 2].turn(calls=0)
    fleet_stub.order("chat", "stop")
    for guard in guards:
        becomes(guard, "stop")
    eventually(lambda: len({event["seq"] for event in fleet_stub.events}) == 602)


def test_a_pause_is_confirmed_only_once_the_agent_has_been_told(fleet_stub):
    busy, stuck = Guard(url=fleet_stub.url), Guard(url=fleet_stub.url)
    assert [stuck.tool_call("adjust", {}, "no change").action for _ in range(4)][-1] == "pause"
    fleet_stub.order(busy.session_id, "pause")
    eventually(lambda: busy._session._watch.decision)
    fleet_stub.order(stuck.session_id, "pause", by="policy")
    assert set(eventually(lambda: fleet_stub.confirmed)) == {stuck.session_id}
    assert busy.before_turn().action == "pause"
    eventually(lambda: busy.session_id in fleet_stub.confirmed)


def test_a_resumes_note_and_budget_go_to_one_request_only(fleet_stub):
    fleet_stub.order("chat", "resume", note="skip row 7", extra_budget={"turns": 5})
    with Guard(session_id="chat", url=fleet_stub.url, budget=Budget(turns=1)) as guard:
        assert "skip row 7" in guard.before_turn().message
        assert not guard.turn().halts
    eventually(lambda: fleet_stub.confirmed)
    with Guard(session_id="chat", url=fleet_stub.url, budget=Budget(turns=1)) as guard:
        assert guard.before_turn().message == ""
        assert guard.turn().action == "stop"


@pytest.mark.parametrize("action", ["pause", "stop"])
@pytest.mark.parametrize(("by", "is_held"), [("policy", False), ("ana", True)])
def test_the_next_user_message_ends_only_a_policys_hold(fleet_stub, action, by, is_held):
    fleet_stub.order("chat", action, by=by)
    guard = Guard(session_id="chat", url=fleet_stub.url)
    assert guard.before_turn().action == action
    assert guard.turn("Something else, then.", role="user").halts == is_held
    assert guard.before_call("search").halts == is_held


@pytest.mark.parametrize("was_suspended", [False, True])
def test_an_order_that_the_long_poll_hears_first_outlives_the_answer_on_joining(fleet_stub, monkeypatch, was_suspended):
    if was_suspended:
        with Guard(session_id="chat", url=fleet_stub.url) as earlier:
            earlier.suspend()
        close_links()
    talk, talks = orders.HttpListener._talk, []

    def talk_second(listener, news):
        eventually(lambda: all(watch.decision for watch in listener._watched()), "the long poll's answer")
        # The next poll would bring the order again.
        monkeypatch.setattr(listener._poller, "exchange_control", lambda request: {})
        talk(listener, news)
        talks.append(news)

    monkeypatch.setattr(orders.HttpListener, "_talk", talk_second)
    fleet_stub.order("chat", "stop")
    guard = Guard(session_id="chat", url=fleet_stub.url)
    eventually(lambda: talks, "the answer on joining")
    assert guard.before_turn().action == "stop"


def test_a_policys_pause_that_comes_after_the_next_message_is_not_obeyed(fleet_stub):
    with Guard(session_id="chat", url=fleet_stub.url) as earlier:
        earlier.tool_call("adjust")
    guard = Guard(session_id="chat", url=fleet_stub.url)
    guard.turn("Something else, then.", role="user")
    fleet_stub.order("chat", "pause", by="policy", seq=fleet_stub.events[1]["seq"])
    eventually(lambda: guard._session._watch.decision)
    assert guard.before_call("search").action == "continue"


def test_a_server_of_the_first_release_is_still_obeyed(fleet_stub):
    fleet_stub.is_first_release = True
    fleet_stub.order("job/7", "pause")
    guard = Guard(session_id="job/7", url=fleet_stub.url)
    assert guard.before_turn().action == "pause"
    fleet_stub.order("job/7", "resume")
    becomes(guard, "continue")
