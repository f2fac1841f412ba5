"""One partition's logic, without a broker: order, keys, time, poison, and recovery from the changelog."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.errors import NewerDataError
from stallwatch.events import Decision, decode_event
from stallwatch.stream.records import DECISION, FORGET, REKEYED, event_to_store, home_partition, json_record
from stallwatch.worker.changelog import state_key, state_value
from tests.support.script import MONDAY, Script
from tests.support.shards import CREATE_TIME, NOW, Owner, Stored, append, compacted, log_of
from tests.support.traffic import core_verdict, interleaved, looping, mixed_sessions, working

EVENTS = interleaved(mixed_sessions(3, steps=3))
VERDICT = core_verdict(EVENTS)
HOUR, YEAR = 3600, 365 * 86400

ODD_TEXT = st.text(st.characters(exclude_categories=()), max_size=20) | st.sampled_from(["\ud83d", "9" * 400, "1e999"])
ODD_JSON = st.recursive(
    st.none() | st.integers(-(2**80), 2**80) | st.floats() | ODD_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ODD_TEXT, inner, max_size=3),
    max_leaves=4,
)
ODD_EVENTS = st.fixed_dictionaries(
    {"session_id": st.just("s1"), "type": st.sampled_from(["session_start", "turn", "tool_call", "session_end"])},
    optional={
        "seq": st.sampled_from([0, 1, 2**63 - 1]),
        "input_tokens": st.sampled_from([0, 10**12]),
        **dict.fromkeys(["agent", "tool", "text", "summary"], ODD_TEXT),
        **dict.fromkeys(["args", "result", "state"], ODD_JSON),
    },
)


def verdict(*owners):
    return [{key: alert for owner in owners for key, alert in owner.alerts().items()}, owners[-1].sessions()]


def appended_at(seconds, records, clock=1):
    return [record._replace(timestamp=int(seconds * 1000), timestamp_type=clock) for record in records]


def test_keys_go_where_the_java_client_puts_them():
    assert [home_partition(f"session-{n}".encode(), 8) for n in (1, 2, 3)] == [4, 3, 2]


@given(st.permutations(EVENTS), st.lists(st.sampled_from(EVENTS), max_size=10))
def test_any_order_and_copies_give_the_verdict_of_the_true_order(events, copies):
    assert len(VERDICT[0]) == 1
    assert verdict(Owner("a").read(log_of(events + copies))) == VERDICT


def test_a_real_gap_delays_a_session_once_and_briefly():
    events = [msgspec.structs.replace(event, seq=event.seq * 10) for event in looping(Script(), 8).events]
    owner = Owner("a").read(log_of(events[:3]))
    assert (owner.sessions()["s1"]["events"], owner.shard.complete_before()) == (1, 1)
    owner.read([], now=NOW + 0.5).read(log_of(events[3:], start=3), now=NOW + 0.5)
    assert verdict(owner) == core_verdict(events)
    assert owner.shard.complete_before() == len(events)


def test_rekeyed_events_wait_for_the_missing_one_until_the_backlog_is_read():
    first, missing, *rest = looping(Script()).events
    owner = Owner("a").read(log_of([first, *rest], headers=(REKEYED,))).read([], now=NOW + 300)
    assert owner.sessions()["s1"]["events"] == 1
    owner.read(log_of([missing], start=50, headers=(REKEYED,)), now=NOW + 300)
    assert verdict(owner) == core_verdict([first, missing, *rest])


def test_held_events_are_bounded(monkeypatch):
    monkeypatch.setattr("stallwatch.worker.shard.MAX_HELD_BYTES", 1000)
    events = working(Script(), 20).events
    assert Owner("a").read(log_of(events[2:])).sessions()["s1"]["events"] == len(events) - 2


@pytest.mark.parametrize("key", [None, b"", b'"s1"', b"someone-else", b"\xff"])
@pytest.mark.parametrize("numbered", [True, False])
def test_a_wrong_key_is_mended_and_the_sink_stores_what_the_worker_judged(key, numbered):
    events = looping(Script()).events
    if not numbered:
        events = [msgspec.structs.replace(event, seq=None, ts=None) for event in events]
    log = [record._replace(key=key) for record in log_of(events)]
    owner = Owner("a").read(log)
    assert not owner.sessions()
    append(log, owner.outputs.records())
    owner.read(log[len(events) :])
    stored = [received.event for record in log if (received := event_to_store(record))]
    assert len(stored) == len(events)
    assert owner.alerts()
    assert verdict(owner) == core_verdict(stored)


def test_the_right_key_in_the_wrong_partition_is_sent_home_with_its_number_and_time():
    record = Stored(b"session-1", b'{"session_id": "session-1", "type": "session_start"}', offset=7)
    (copy,) = Owner("a", partitions=8).read([record]).outputs.records()
    assert copy.partition == 4
    assert decode_event(copy.value) == event_to_store(record).event
    assert (event_to_store(record).event.seq, event_to_store(record).event.ts) == (7, NOW)


@given(st.one_of(st.none(), st.binary(max_size=200), st.text().map(str.encode)))
def test_any_bytes_become_a_dead_letter(value):
    owner = Owner("a").read([Stored(b"k", value, offset=5)])
    assert [letter["place"] for letter in owner.dead_letters()] == ["stallwatch.events[0]@5"]
    assert event_to_store(Stored(b"k", value)) is None


@given(st.lists(ODD_EVENTS, min_size=1, max_size=12))
def test_whatever_is_accepted_can_be_saved_and_recovered(events):
    """A session that could not be saved would stop its partition at every checkpoint."""
    log = [Stored(b"s1", json.dumps(event).encode(), offset) for offset, event in enumerate(events * 4)]
    owner = Owner("a").read(log).read([], now=NOW + 1)
    owner.save()
    assert not [letter for letter in owner.dead_letters() if letter["reason"].startswith("detection failed")]
    assert Owner("b", owner.changelog).sessions() == owner.sessions()


def test_an_order_in_the_wrong_partition_is_sent_on_unless_it_is_oversized():
    order = json_record("stallwatch.events", "session-1", {}, FORGET)
    log = [Stored(order.key, value, headers=order.headers) for value in (order.value, bytes(1 << 20))]
    owner = Owner("a", partitions=8).read(log)
    assert owner.outputs.rekeyed == [order._replace(partition=4)]
    assert [letter["reason"] for letter in owner.dead_letters()] == ["too large for an order"]


def test_a_fault_in_detection_costs_one_event(monkeypatch):
    owner = Owner("a")
    detector, observe = owner.shard.tracker.detector, owner.shard.tracker.detector.observe
    monkeypatch.setattr(
        detector, "observe", lambda *args, **named: 1 / 0 if args[1].session_id == "bad" else observe(*args, **named)
    )
    owner.read(log_of(Script("bad").events + looping(Script()).events))
    assert [letter["reason"] for letter in owner.dead_letters()] == [
        "detection failed: ZeroDivisionError('division by zero')"
    ]
    assert owner.kinds() == [("s1", "stuck_in_loop")]


def test_a_backlog_of_hours_is_not_silence_but_a_silence_inside_it_is():
    live, owner = Script("live"), Owner("a")
    owner.read(appended_at(NOW - 5 * HOUR, log_of(live.events + Script("dead").events)))
    assert not owner.tick().alerts()
    for step in range(1, 21):
        events = working(live, 1).events[-2:]
        owner.read(appended_at(NOW - 5 * HOUR + step * 900, log_of(events, start=2 * step))).tick()
    assert owner.kinds() == [("dead", "timed_out")]


@pytest.mark.parametrize("error", [-20 * YEAR, 20 * YEAR])
def test_an_agents_wrong_clock_neither_causes_nor_hides_silence(error):
    events = working(Script(at=MONDAY + error), 2).events
    owner = Owner("a").read(appended_at(MONDAY + error, log_of(events), CREATE_TIME))
    owner.shard.caught_up_at = NOW + 60
    assert not owner.tick().alerts()
    owner.shard.caught_up_at = NOW + HOUR
    assert owner.tick().kinds() == [("s1", "timed_out")]


def test_ended_sessions_are_freed_from_memory_and_from_the_changelog():
    changelog = []
    Owner("a", changelog).read(log_of(EVENTS)).save()
    heir = Owner("b", changelog)
    assert len(heir.sessions()) == len(compacted(changelog)) == 3
    heir.shard.caught_up_at = NOW + 2 * HOUR
    heir.tick().save()
    assert (heir.sessions(), len(compacted(changelog))) == ({}, 3)
    heir.shard.caught_up_at = NOW + 8 * 24 * HOUR
    heir.tick().save()
    assert compacted(changelog) == []


@pytest.mark.parametrize("ends", [True, False])
def test_a_user_who_returns_days_later_goes_on_in_the_same_session(ends):
    script, later = working(Script().user("Find the invoice."), 2).say("Here it is."), NOW + 3 * 24 * HOUR
    first = len((script.end() if ends else script).events)
    owner = Owner("a").read(log_of(script.events))
    owner.shard.caught_up_at = later
    for _ in range(3):
        owner.save()
        owner.tick()
    assert owner.sessions() == {}
    working(script.wait(3 * 24 * HOUR).user("Now the other one."), 2)
    for each in (owner, Owner("b", owner.changelog, position=first)):
        each.read(log_of(script.events[first:], first, timestamp=int(later * 1000)), later)
        assert (each.sessions()["s1"]["events"], each.sessions()["s1"]["requests"]) == (len(script.events), 2)


def test_dormant_sessions_are_bounded_by_bytes_and_can_be_deleted(monkeypatch):
    monkeypatch.setattr("stallwatch.worker.shard.MAX_DORMANT_BYTES", 5000)
    owner = Owner("a").read(log_of(interleaved([working(Script(f"s{number}"), 1).end() for number in range(50)])))
    owner.shard.caught_up_at = NOW + HOUR
    owner.tick().save()
    owner.save()
    kept = compacted(owner.changelog)
    assert 0 < len(kept) < 25
    owner.read([Stored(kept[0].key.partition(b"/")[2], b"{}", 999, (FORGET,))]).save()
    assert compacted(owner.changelog) == kept[1:]


def test_a_resent_start_without_a_time_is_a_copy_and_no_new_run():
    events = [msgspec.structs.replace(event, ts=None) for event in working(Script(), 2).events]
    owner = Owner("a").read(log_of(events)).read(log_of(events, 9, timestamp=int(NOW + 5) * 1000), NOW + 5)
    assert (owner.sessions()["s1"]["events"], owner.sessions()["s1"]["unused_events"]) == (len(events), 0)
    assert owner.outputs.records() == []


def test_orders_reach_the_session_in_the_order_of_its_events():
    pause = Decision(decision_id="d", session_id="s1", action="pause", ts=NOW, by="test")
    log = log_of(Script().events + Script("s2").events)
    append(log, [json_record("", "s1", pause, DECISION), json_record("", "s2", {}, FORGET)])
    owner = Owner("a").read(log)
    owner.shard.caught_up_at = NOW + HOUR
    assert (owner.tick().alerts(), list(owner.sessions())) == ({}, ["s1"])
    assert [event_to_store(record) for record in log[2:]] == [None, None]


@given(st.data())
def test_crashes_and_zombies_at_any_point_change_nothing(data):
    """Each owner reads on and saves, perhaps without committing. It may then wake and save again under a later one."""
    log, changelog, committed, owners = log_of(data.draw(st.permutations(EVENTS))), [], 0, []
    for name in "abcd":
        owner = Owner(name, changelog, committed)
        reached = data.draw(st.integers(committed, len(log)))
        offset = owner.read(log[committed:reached]).save()
        committed = data.draw(st.sampled_from([committed, offset]))
        owner.read(log[reached : data.draw(st.integers(reached, len(log)))])
        owners.append(owner)
        data.draw(st.sampled_from(owners)).save()
        changelog[:] = data.draw(st.sampled_from([list(changelog), compacted(changelog)]))
    assert verdict(*owners, Owner("z", changelog, committed).read(log[committed:])) == VERDICT


def test_a_late_write_from_a_former_owner_does_not_replace_newer_state():
    log, changelog = log_of(working(Script(), 10).events), []
    zombie = Owner("a", changelog).read(log[:5])
    Owner("b", changelog).read(log).save()
    zombie.save()
    heir = Owner("c", compacted(changelog), len(log))
    assert heir.sessions()["s1"]["events"] == len(log)


def test_a_new_owner_leaves_one_copy_of_each_session():
    log, changelog = log_of(working(Script(), 3).events), []
    for position, name in enumerate("abc"):
        Owner(name, changelog, position).read(log[position : position + 1]).save()
    assert [record.key for record in compacted(changelog)] == [b"c/s1"]


def test_a_crowded_worker_packs_each_session_at_once_and_pages_alike():
    log, crowded = log_of(working(Script("busy"), 3).events + looping(Script()).events), Owner("a")
    crowded.shard._context.is_crowded = True
    assert crowded.read(log).alerts() == Owner("b").read(log).alerts() != {}
    assert crowded.shard.tracker.sessions["busy"].memory is None


def test_a_large_state_is_stored_small_and_comes_back_whole():
    labels = {f"label-{number}": "a long description " * 25 for number in range(60)}
    owner = Owner("a").read(log_of(Script(labels=labels).events))
    owner.save()
    assert len(owner.changelog[0].value) < 16_000
    assert Owner("b", owner.changelog).sessions()["s1"]["labels"] == labels


def test_damaged_state_costs_only_its_own_session():
    changelog = [Stored(state_key(b"x", "broken"), state_value(0, b"\x01\xc1")), Stored(None, b"?", offset=1)]
    Owner("a", changelog).read(log_of(Script().events)).save()
    assert list(Owner("b", changelog).sessions()) == ["s1"]
    assert state_key(b"x", "broken") not in [record.key for record in compacted(changelog)]


@pytest.mark.parametrize("value", [b"\x02" + bytes(20), state_value(0, b"\x7f\x80")])
def test_state_from_a_newer_release_is_refused(value):
    with pytest.raises(NewerDataError, match="upgrade stallwatch"):
        Owner("a", [Stored(state_key(b"x", "s1"), value)])


def test_the_largest_dead_letter_fits_in_a_record():
    (letter,) = Owner("a").read([Stored(None, b"\x00" * 5_000_000)]).outputs.dead_letters
    assert len(letter.value) < 1_000_000
    assert json.loads(letter.value)["reason"].startswith("not JSON")
