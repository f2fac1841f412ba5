"""Marks that stallwatch puts into agents' text, and clipping."""

import xxhash

from stallwatch.events.limits import MAX_TEXT_CHARS

# A line with this prefix is our own warning to the model, so detection never counts it as news.
NOTICE_PREFIX = "[stallwatch]"

DIGEST_PREFIX = "[digest "

# Detection masks hexadecimal ids as volatile, so digests use other letters.
_DIGEST_LETTERS = str.maketrans("0123456789abcdef", "ghijklmnopqrstuv")


def digest_mark(hex_digest: str) -> str:
    """Stand in for hidden text: detection treats equal marks as equal text, and unequal marks as unrelated."""
    return f"{DIGEST_PREFIX}{hex_digest.translate(_DIGEST_LETTERS)}]"


def clip_text(text: str, limit: int = MAX_TEXT_CHARS) -> str:
    """Keep both ends of an oversized text, with its length and a hash of the whole between them."""
    if len(text) <= limit:
        return text
    whole = digest_mark(xxhash.xxh3_64_hexdigest(text.encode(errors="replace")))
    gap = f"\n[clipped from {len(text)} characters] {whole}\n"
    kept = (limit - len(gap)) // 2
    return text[:kept] + gap + text[-kept:]


def excerpt(text: str, limit: int = 120) -> str:
    """One short line of a text, for a summary or a table cell."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1] + "…"
