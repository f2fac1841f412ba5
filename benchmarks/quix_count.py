"""A peer for the worker benchmark: Quix Streams parsing each record and counting per key in its state store.

Run by `benchmarks.worker`, in an environment of its own, as `quix_count.py SERVERS TOPIC RECORDS SECONDS`.
"""

import json
import sys
import time
import uuid

from quixstreams import Application

servers, topic, records, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
app = Application(servers, consumer_group=f"quix-{uuid.uuid4().hex}", auto_offset_reset="earliest", loglevel="ERROR")
count, started_at, cpu_before = 0, 0.0, 0.0


def count_per_key(_, state):
    global count, started_at, cpu_before
    if not count:
        started_at, cpu_before = time.perf_counter(), time.process_time()
    state.set("count", state.get("count", 0) + 1)
    count += 1
    if count == records or (count % 500 == 0 and time.perf_counter() - started_at > seconds):
        print(json.dumps([count, time.perf_counter() - started_at, time.process_time() - cpu_before]), flush=True)
        app.stop()


app.dataframe(app.topic(topic, value_deserializer="json")).update(count_per_key, stateful=True)
app.run()
