"""Workers on a real broker while things go wrong. The outcome must be that of the core run directly."""

import random
import threading
import time

from stallwatch.guard.kafka_transport import KafkaTransport
from stallwatch.stream.records import event_record
from tests.support.commands import eventually
from tests.support.script import Script
from tests.support.traffic import core_verdict, fleet_verdict, interleaved, mixed_sessions, working

NO_CHECKPOINTS = {"STALLWATCH_KAFKA__CHECKPOINT_SECONDS": "3600"}


def send(fleet, events):
    fleet.send(event_record(fleet.topics.events, event) for event in events)


def in_parts(events, count):
    size = -(-len(events) // count)
    return [events[start : start + size] for start in range(0, len(events), size)]


def wait_until_read(worker, records):
    eventually(lambda: worker.metrics()["stallwatch_worker_records_total"] >= records, "the worker to read")


def test_workers_join_leave_and_are_killed_in_mid_flow(kafka_fleet, workers):
    events = interleaved(mixed_sessions(150, steps=20))
    parts, rng, stopped = in_parts(events, 400), random.Random(9), threading.Event()
    emitter = KafkaTransport(kafka_fleet.config)

    def flow():
        for part in parts:
            for event in part:
                emitter.emit(event)
            stopped.wait(0.05)

    first = workers.start().wait_ready()
    agents = threading.Thread(target=flow)
    agents.start()
    try:
        for _ in range(2):
            workers.start()
            workers.wait_balanced()
            time.sleep(rng.random())
            workers.running[0].kill()
        workers.start()
        workers.wait_balanced()
        workers.running[0].stop()
    finally:
        stopped.set()
        agents.join()
        emitter.close(60)
    assert first.process.returncode == -9
    assert fleet_verdict(kafka_fleet) == core_verdict(events)


def test_a_worker_woken_from_a_freeze_does_not_overwrite_newer_state(kafka_fleet, workers):
    fleet, events = kafka_fleet, interleaved(mixed_sessions(40))
    early, middle, late = in_parts(events, 3)
    send(fleet, early)
    zombie = workers.start_monitored(**NO_CHECKPOINTS).wait_ready()
    wait_until_read(zombie, len(early))
    zombie.freeze()
    send(fleet, middle)
    heir = workers.start()
    fleet.drain()
    saved = len(fleet.records(fleet.topics.changelog))

    # It wakes with unsaved state that is now out of date, and is asked to hand its partitions over.
    zombie.wake()
    zombie.wait_ready(rebalances=2)
    assert len(fleet.records(fleet.topics.changelog)) == saved
    heir.stop()
    eventually(lambda: zombie.assignments()[-1] == {0, 1, 2, 3}, "the woken worker to take over")
    read = zombie.metrics()["stallwatch_worker_records_total"]
    send(fleet, late)
    wait_until_read(zombie, read + len(late))
    zombie.stop()
    assert fleet_verdict(fleet) == core_verdict(events)


def test_the_broker_is_killed_under_a_worker_and_an_agent(kafka_fleet, workers):
    fleet, events = kafka_fleet, interleaved(mixed_sessions(40))
    before, during, after = in_parts(events, 3)
    worker, emitter = workers.start().wait_ready(), KafkaTransport(fleet.config)
    for event in before:
        emitter.emit(event)
    assert emitter.flush(60)
    fleet.broker.kill()
    try:
        for event in during:
            emitter.emit(event)
        assert not emitter.flush(0.2)
    finally:
        fleet.broker.start()
    for event in after:
        emitter.emit(event)
    emitter.close(90)
    assert fleet_verdict(fleet) == core_verdict(events)
    assert (emitter.dropped, workers.running) == (0, [worker])


def test_sessions_keep_their_state_when_partitions_are_added(kafka_fleet, workers):
    fleet, events = kafka_fleet, interleaved(mixed_sessions(40))
    early, late = in_parts(events, 2)
    send(fleet, early)
    # So that a checkpoint falls between Faust's end and the worker's noticing it.
    worker = workers.start(STALLWATCH_KAFKA__CHECKPOINT_SECONDS="0.01")
    fleet.drain()
    with fleet.broker.admin() as admin:
        admin.create_partitions({fleet.topics.events: 7})
    eventually(lambda: fleet.partitions() == 7, "the new partitions")
    send(fleet, late)
    eventually(lambda: worker.assignments()[-1] == set(range(7)), "the worker to read all seven")
    assert fleet_verdict(fleet) == core_verdict(events)


def test_a_backlog_is_not_silence(kafka, workers):
    """Everything in the topic is older than the limit of silence, but only one session ever paused that long."""
    fleet, live = kafka.fleet(partitions=1, checkpoint_seconds=0.01), working(Script("live"), 5).end()
    send(fleet, Script("dead").events)
    for part, burst in zip(
        in_parts(live.events, 4), in_parts(working(Script("burst"), 4000).end().events, 4), strict=True
    ):
        send(fleet, part + burst)
    times = [record.timestamp / 1000 for record in fleet.records(fleet.topics.events)]
    # Over the two seconds between a script's own times, which the core also counts.
    limit = max(max(times) - min(times), 2) + 0.1
    eventually(lambda: time.time() > max(times) + limit, "the backlog to age")
    workers.start(**fleet.env, STALLWATCH_DETECTION__SILENCE_SECONDS=str(limit))
    fleet.drain()

    def silent():
        return [alert["session_id"] for alert in fleet.alerts().values() if alert["kind"] == "timed_out"]

    assert eventually(silent, "the dead session to be noticed") == ["dead"]
    assert [fleet.sessions()[name]["events"] for name in ("live", "burst")] == [12, 8002]
    assert max(len(record.value) for record in fleet.records(fleet.topics.changelog)) < 16_000
