"""Kafka: topics, the agents' emitter, the clients that `serve` uses, and the Faust worker.

`topics`, `records`, `emitter`, `writer` and `control` work on the base install; the rest needs the `server` extra.
"""
