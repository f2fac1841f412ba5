"""The reference for the Kafka benchmarks: a Faust agent with default settings that only parses each record.

Run by `kafka_support.stock_faust_rate` as `stock_faust.py SERVERS TOPIC RECORDS SECONDS`.
"""

import json
import os
import sys
import time
import uuid

import faust

servers, topic, records, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
app = faust.App(f"stock-{uuid.uuid4().hex}", broker=f"kafka://{servers}", web_enabled=False, topic_disable_leader=True)


@app.agent(app.topic(topic, value_serializer="json"))
async def parse(stream):
    count = 0
    async for _ in stream:
        if not count:
            started_at, cpu_before = time.perf_counter(), time.process_time()
        count += 1
        if count == records or (count % 500 == 0 and time.perf_counter() - started_at > seconds):
            spent = [count, time.perf_counter() - started_at, time.process_time() - cpu_before]
            print(json.dumps(spent), file=sys.__stdout__, flush=True)
            os._exit(0)


if __name__ == "__main__":
    sys.argv[1:] = ["--quiet", "worker", "--without-web"]
    app.main()
