"""A verdict depends on what the agent did, and not on how its events travelled."""

import random

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stallwatch.detect import Detector, SessionState, SessionTracker, decode_state, encode_state
from stallwatch.events import ToolCall, Turn
from tests.support.detection import alerts_of, pages_of, run
from tests.support.healthy_sessions import HEALTHY
from tests.support.script import Script
from tests.support.stuck_sessions import STUCK, WORDS, source_file

BUILDERS = [*(build for build, _, _ in STUCK.values()), *HEALTHY.values()]


@st.composite
def scripts(draw, session_id="s1"):
    """One to three kinds of behaviour, one after another."""
    script, rng = Script(session_id), random.Random(draw(st.integers(0, 99)))
    for build in draw(st.lists(st.sampled_from(BUILDERS), min_size=1, max_size=3)):
        build(script, rng)
    return script


def tracked(events):
    tracker = SessionTracker(Detector())
    return [alert for event in events for alert in tracker.observe(event, event.ts)]


@given(scripts(), st.randoms(use_true_random=False))
def test_copies_change_nothing(script, rng):
    events = []
    for at, event in enumerate(script.events):
        events += [event, script.events[rng.randint(0, at)]] if at % 3 else [event]
    assert tracked(events) == alerts_of(script)


@given(scripts("a"), scripts("b"), st.integers(0, 99))
def test_interleaving_with_another_session_changes_nothing(first, second, seed):
    turns = [iter(first.events)] * len(first.events) + [iter(second.events)] * len(second.events)
    random.Random(seed).shuffle(turns)
    alerts = sorted(tracked(map(next, turns)), key=lambda alert: alert.session_id)
    assert alerts == alerts_of(first) + alerts_of(second)


@given(scripts(), st.integers(1, 9))
def test_a_packed_memory_is_stored_and_judged_like_any_other(script, every):
    detector, state, alerts = Detector(), SessionState(session_id="s1"), []
    for at, event in enumerate(script.events):
        alerts += detector.observe(state, event, event.ts)
        if at % every == 0:
            before = encode_state(state), state.summary()
            state.pack()
            assert (encode_state(state), state.summary()) == before
            assert state.memory is None or state.memory.is_looping or state.ended
    assert alerts == alerts_of(script)


@given(scripts(), st.integers(1, 40))
def test_batches_with_a_save_and_restore_between_them_change_nothing(script, batch):
    alerts, saved = [], None
    for start in range(0, len(script.events), batch):
        tracker = SessionTracker(Detector())
        if saved:
            tracker.sessions["s1"] = decode_state(saved)
        alerts += [
            alert for event in script.events[start : start + batch] for alert in tracker.observe(event, event.ts)
        ]
        saved = encode_state(*tracker.take_changes().changed)
    _, state, expected = run(script)
    assert (alerts, saved) == (expected, encode_state(state))


@given(scripts(), scripts(), st.integers(0, 99))
def test_the_guards_questions_can_be_asked_at_any_step_and_change_nothing(first, second, seed):
    turns = [iter(first.events)] * len(first.events) + [iter(second.events)] * len(second.events)
    random.Random(seed).shuffle(turns)
    detector, state = Detector(), SessionState(session_id="s1")
    for seq, event in enumerate(map(next, turns)):
        before = encode_state(state)
        detector.suspicion(state, event.agent)
        if isinstance(event, ToolCall):
            detector.futile_retry(state, event.tool, event.args, event.agent)
        assert encode_state(state) == before
        detector.observe(state, replace(event, seq=seq), event.ts)


@given(scripts())
def test_renaming_tools_changes_no_verdict(script):
    def verdicts():
        return [(page.alert_id, page.seq, page.evidence["pattern"]) for page in pages_of(script)]

    before = verdicts()
    script.events = [
        replace(event, tool=f"x{event.tool[::-1]}") if isinstance(event, ToolCall) else event for event in script.events
    ]
    assert verdicts() == before


@given(st.sampled_from(["same_call_and_result", "cycle_of_3", "toggled_flags"]), st.integers(0, 999))
def test_a_modest_reordering_still_pages_once_and_counts_the_same(kind, seed):
    script, rng = Script(), random.Random(seed)
    STUCK[kind][0](script, rng)
    usage = run(script)[1].usage()
    script.events.sort(key=lambda event: event.seq + rng.uniform(0, 3))
    _, state, alerts = run(script)
    assert ([alert.kind for alert in alerts], state.turns, state.tokens) == (
        ["stuck_in_loop"],
        usage.turns,
        usage.tokens,
    )


@given(st.lists(st.integers(0, 60)))
def test_seen_numbers_behave_as_a_set(numbers):
    detector, state, seen = Detector(), SessionState(session_id="s"), set()
    for number in numbers:
        detector.observe(state, Turn(session_id="s", seq=number, role="user"), 5.0 + len(seen))
        seen.add(number)
        assert (state.events, state.unused_events) == (len(seen), 0)
    runs = state.seen
    assert {number for start, end in zip(runs[::2], runs[1::2], strict=True) for number in range(start, end)} == seen


@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"),
            st.none() | st.text(max_size=30) | st.floats() | st.lists(st.text(max_size=5)),
            st.text(),
        ),
        max_size=12,
    )
)
def test_any_content_can_be_judged_and_stored(steps):
    script = Script()
    for tool, value, text in steps * 4:
        script.user(text).say(text, state=value).call(tool, {text[:2]: value}, text or value)
    detector, state, _ = run(script)
    detector.suspicion(state)
    assert encode_state(decode_state(encode_state(state))) == encode_state(state)


def test_state_stays_within_16_kb_however_long_the_session():
    script, rng = Script(labels={"model": "m" * 40}), random.Random(0)
    for n in range(3):
        for build in BUILDERS:
            build(script, rng)
            script.step(
                "write", {"file": rng.choice(WORDS), "text": source_file(f"w{n}")}, source_file(f"r{rng.random()}", 400)
            )
    tracker, largest = SessionTracker(Detector()), 0
    for event in script.events:
        if not isinstance(event, Turn | ToolCall) or event.agent is None:
            tracker.observe(replace(event, seq=event.seq * 2), event.ts)
            largest = max(largest, len(encode_state(tracker.sessions["s1"])))
    assert largest <= 16 * 1024
