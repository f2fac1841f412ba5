"""Limits on one event. Each is far above real use; `docs/events.md` lists them for users."""

# A record may be large before clipping, because tools return whole files and images.
MAX_RECORD_BYTES = 64 * 1024 * 1024

# An event has at most two such fields, so even fully escaped it stays under Faust's 1,000,000 bytes.
MAX_TEXT_CHARS = 64 * 1024

MAX_DEPTH = 100
MAX_NAME_CHARS = 512
MAX_LABELS = 64

# ClickHouse and msgpack hold 64 bits, and sums of counts must not wrap.
MAX_SEQ = 2**63 - 1
MAX_COUNT = 10**12

# The last second that ClickHouse's DateTime64 holds (the end of 2299).
MAX_EPOCH_SECONDS = 10_413_791_999
