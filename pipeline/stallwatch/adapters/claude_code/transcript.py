"""Hooks are told neither token counts nor that `--max-turns` was reached. The transcript has both."""

from pathlib import Path

import msgspec

from stallwatch.adapters.claude_code.saved import Saved


class _Usage(msgspec.Struct):
    input_tokens: int = 0
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int = 0


class _Message(msgspec.Struct):
    id: str = ""
    usage: _Usage | None = None


class _Attachment(msgspec.Struct):
    type: str = ""


class _Line(msgspec.Struct):
    message: _Message | None = None
    attachment: _Attachment | None = None


class News(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    hit_turn_limit: bool = False


def read_news(path: str, saved: Saved) -> News:
    """What has been written since the last look. Claude Code writes late, so tokens can trail by a turn."""
    news = News()
    for line in _new_lines(Path(path), saved):
        try:
            entry = msgspec.json.decode(line, type=_Line)
        except (msgspec.DecodeError, UnicodeError):
            continue
        news.hit_turn_limit |= entry.attachment is not None and entry.attachment.type == "max_turns_reached"
        # A response is written as a line for each block, and each line repeats its usage.
        if entry.message and (usage := entry.message.usage) and entry.message.id != saved.last_message_id:
            saved.last_message_id = entry.message.id
            cached = (usage.cache_creation_input_tokens or 0) + (usage.cache_read_input_tokens or 0)
            news.input_tokens += usage.input_tokens + cached
            news.output_tokens += usage.output_tokens
    return news


def _new_lines(file: Path, saved: Saved) -> list[bytes]:
    try:
        if saved.transcript_offset is None:
            # What came before the first hook was not spent under this guard.
            saved.transcript_offset = file.stat().st_size if file.is_file() else 0
        with file.open("rb") as transcript:
            transcript.seek(saved.transcript_offset)
            whole_lines, newline, _ = transcript.read().rpartition(b"\n")
    except OSError:
        return []
    saved.transcript_offset += len(whole_lines) + len(newline)
    return whole_lines.split(b"\n")
