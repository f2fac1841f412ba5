"""Limits on files. Each is far above real use; `docs/formats.md` lists them for users."""

from stallwatch.events.limits import MAX_RECORD_BYTES

MAX_LINE_BYTES = MAX_RECORD_BYTES

# SWE-agent repeats the whole prompt in every step, so its indented documents grow with the square of the run.
MAX_DOCUMENT_BYTES = 256 * 1024 * 1024

# Transcripts compress about tenfold and the tightest loops about a hundredfold; only padding goes past both figures.
MAX_EXPANSION = 400
EXPANSION_APPLIES_FROM_BYTES = 256 * 1024 * 1024

MAX_OPEN_SESSIONS = 1_000_000

# Claude Code can write dozens of housekeeping lines before its first message.
RECORDS_TO_RECOGNISE = 200
