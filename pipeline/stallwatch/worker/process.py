"""A worker process from start to stop: its background loops, `/healthz` and `/metrics`, and starting over."""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from aiohttp import web
from aiokafka.errors import KafkaError
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stallwatch.config import Config
from stallwatch.config.kafka import KafkaConfig
from stallwatch.config.reload import Reloader
from stallwatch.detect import Detector, LiveBaselines
from stallwatch.errors import ConfigError, InputError
from stallwatch.events import Baseline
from stallwatch.events.privacy import Redactor
from stallwatch.retries import aretry
from stallwatch.stream.connection import unreachable
from stallwatch.stream.consumers import assign_all, new_consumer
from stallwatch.stream.heartbeats import Process, detection_digest, send_heartbeats
from stallwatch.stream.producer import Sender
from stallwatch.stream.records import Record, place_of, read_json
from stallwatch.stream.topics import Topics, digest_key, ensure_topics, read_layout
from stallwatch.worker.changelog import move_state
from stallwatch.worker.faust_app import DetectionApp, PartitionsChangedError, is_passing
from stallwatch.worker.shard import Context
from stallwatch.worker.worker import Worker

log = logging.getLogger(__name__)

# Under the 30 s that Kubernetes allows. What is not saved by then is read again by the next owner.
_LEAVE_SECONDS = 20.0
_LEAVE_UNSAVED_SECONDS = 2.0
_RESTART_SECONDS = 1.0

_BROKER_SILENT_SECONDS = 30
_COUNTERS = {
    "records": "Records read from the events topic.",
    "alerts": "Alerts sent.",
    "dead_letters": "Records that could not be read.",
    "rekeyed": "Events sent on to their session's partition.",
    "checkpoints": "Checkpoints completed.",
    "state_bytes": "Bytes of session state written to the changelog.",
}


class BaselineFeed:
    """Keeps a worker's baselines equal to those in the baselines topic."""

    def __init__(self, config: KafkaConfig) -> None:
        self.baselines = LiveBaselines()
        self._topic = Topics(config).baselines
        self._consumer = new_consumer(config, fetch_max_wait_ms=1000)

    async def load(self) -> None:
        """Read what is there, so that the first event after a restart is judged like the last one before it."""
        consumer = self._consumer
        await consumer.start()
        while not await assign_all(consumer, self._topic):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
            while end and await consumer.position(partition) < end:
                await self._read()

    async def follow(self) -> None:
        while True:
            await self._read()

    async def _read(self) -> None:
        for records in (await self._consumer.getmany(timeout_ms=1000)).values():
            for record in records:
                self._apply(record)

    def _apply(self, record: Record) -> None:
        if record.value is None:
            self.baselines.remove((record.key or b"").decode(errors="replace"))
            return
        try:
            self.baselines.update(read_json(record, Baseline))
        except InputError as error:
            log.warning("skipped %s: %s", place_of(record), error)


async def run_worker(reloader: Reloader, monitor: tuple[str, int] | None = None) -> None:
    """Detect until cancelled, then save and leave the group.

    Returns when the worker must start over, once the broker is there for it. That takes a new process, because a
    Faust app cannot be started twice and leaves a thread behind.
    """
    config = reloader.at_start
    kafka = config.kafka
    feed, sender = BaselineFeed(kafka), Sender(kafka)
    detector = Detector(config.detection, feed.baselines)
    partitions = await asyncio.to_thread(ensure_topics, kafka)
    layout = await asyncio.to_thread(read_layout, kafka)
    redactor = Redactor(await asyncio.to_thread(digest_key, kafka) if config.store.redact else None)
    worker = Worker(Context(Topics(kafka), detector, partitions, secrets.token_hex(4).encode(), redactor), sender)
    if monitor:
        await serve_monitor(worker, *monitor)
    app = DetectionApp(kafka, worker, layout.state_partitions if layout else partitions)
    log.info("joining the group %s at %s", worker.context.topics.worker_group, kafka.servers)
    _tune_garbage_collection()
    try:
        await asyncio.gather(sender.start(), feed.load())
        await _detect(app, feed, reloader, sender)
    except PartitionsChangedError:
        log.info("the events topic has new partitions; moving sessions to theirs")
        log.info("moved %d sessions", await asyncio.to_thread(move_state, kafka))
    except (KafkaError, TimeoutError) as error:
        if isinstance(error, KafkaError) and not is_passing(error):
            raise unreachable(kafka, error) from error
        log.warning("%s; starting over from the last checkpoint", unreachable(kafka, error))
        await asyncio.sleep(_RESTART_SECONDS)
        await aretry(asyncio.to_thread, ensure_topics, kafka)


async def _detect(app: DetectionApp, feed: BaselineFeed, reloader: Reloader, sender: Sender) -> None:
    worker, kafka = app.worker, app.kafka_config
    process = Process(roles=("worker",), started_at=time.time())

    async def reconfigure(config: Config) -> None:
        worker.use_detector(Detector(config.detection, feed.baselines))

    def describe() -> Process:
        digest = detection_digest(worker.context.detector.config)
        return replace(process, detection=digest, refused_config=reloader.refused, needs_restart=reloader.needs_restart)

    heartbeats = asyncio.create_task(send_heartbeats(kafka, describe, sender.deliver))
    loops = [
        app.run(),
        feed.follow(),
        worker.follow_end_offsets(app),
        _checkpoint_every(kafka.checkpoint_seconds, app),
        reloader.run(reloader.at_start, reconfigure, sections=("detection", "kafka")),
    ]
    tasks = [heartbeats, *map(asyncio.create_task, loops)]
    try:
        # Cancelling this leaves the tasks running, as it should: a checkpoint cut short would lose its changes.
        failed, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        try:
            await asyncio.wait_for(app.leave(save=True), _LEAVE_SECONDS)
        except (KafkaError, TimeoutError):
            log.warning("stopped without a last checkpoint; the next owner reads those events again")
        heartbeats.cancel()
        await asyncio.wait([heartbeats])
        raise
    # Faust's crash closes its consumer's loop, which another task can run into before `run` reports the cause.
    cause = app.crash_reason
    # After a failure, state in memory may be ahead of what was sent, so none of it may be saved.
    for task in tasks:
        task.cancel()
    with suppress(KafkaError, TimeoutError, RuntimeError):
        await asyncio.wait_for(app.leave(save=False), _LEAVE_UNSAVED_SECONDS)
    if cause:
        raise cause
    failed.pop().result()


async def _checkpoint_every(seconds: float, app: DetectionApp) -> None:
    while True:
        await asyncio.sleep(seconds)
        if app.is_running:
            await app.worker.checkpoint(app)


def _tune_garbage_collection() -> None:
    """Sessions are millions of long-lived objects without cycles, which each full collection would walk in vain."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 1000)


class _WorkerCollector(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        worker = self._worker
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"stallwatch_worker_{name}", meaning, worker.counts[name])
        yield GaugeMetricFamily("stallwatch_worker_partitions", "Partitions being read.", len(worker.open_shards()))
        yield GaugeMetricFamily("stallwatch_worker_sessions", "Sessions in memory.", worker.session_count())
        yield GaugeMetricFamily("stallwatch_worker_lag_records", "Records not yet read.", worker.lag_records)


async def serve_monitor(worker: Worker, host: str, port: int) -> None:
    registry = CollectorRegistry()
    registry.register(_WorkerCollector(worker))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(_: web.Request) -> web.Response:
        healthy = time.monotonic() - worker.broker_heard_at < _BROKER_SILENT_SECONDS
        body = {"status": "ok" if healthy else "Kafka is not answering", "partitions": sorted(worker.open_shards())}
        return web.json_response(body, status=200 if healthy else 503)

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
