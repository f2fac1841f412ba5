"""Whether a result holds anything that the agent has not seen, by a bounded ring of line hashes."""

from itertools import repeat

from xxhash import xxh32_digest

from stallwatch.detect.loops.actions import values_of
from stallwatch.detect.loops.volatile import MASK, mask_volatile

# 5 KB of state. The rest of a longer result counts as one line.
_REMEMBERED_LINES = 1280
_HASH_BYTES = 4

_FEW_LINES = 4
_FEW_CHARS = 800
_FEW_MASKS = 6
_ECHOED_LINE_CHARS = 40


def learn_lines(known: bytearray, text: str, seed: int, action: str) -> float:
    """Remember the lines of `text` and return the share of them that is new to the agent whose seed this is."""
    lines = text.encode(errors="replace").split(b"\n", _REMEMBERED_LINES - 1)
    hashes = list(map(xxh32_digest, lines, repeat(seed)))
    unseen: list[int] = []
    for at, digest in enumerate(hashes):
        if known.find(digest) < 0:
            unseen.append(at)
            if len(unseen) > _FEW_LINES:
                _remember(known, hashes)
                return len(unseen) / (at + 1)
    if not unseen:
        return 0.0
    # So little is new that it may be only a time, an id or an echo of the arguments.
    steady = [xxh32_digest(line.encode(), seed) for line in _steady_lines(lines, unseen, action)]
    new = sum([known.find(digest) < 0 for digest in steady]) if steady else len(unseen)
    _remember(known, [*(hashes[at] for at in unseen), *steady])
    return new / len(lines)


def learn_hash(known: bytearray, text: str, seed: int) -> bool:
    """Remember one text. False if it was known."""
    digest = xxh32_digest(text.encode(errors="replace"), seed)
    if digest in known:
        return False
    _remember(known, [digest])
    return True


def _steady_lines(lines: list[bytes], unseen: list[int], action: str) -> list[str]:
    if sum([len(lines[at]) for at in unseen]) > _FEW_CHARS:
        return []
    action = action.lower()
    steady = []
    for at in unseen:
        line = lines[at].decode().lower()
        # A heading or a footer repeats the question. In the body, the same words show that a write took effect.
        if at in (0, len(lines) - 1):
            line = _without_echo(line, action, has_other_lines=len(lines) > len(unseen))
        steady.append(mask_volatile(line))
    # A page of ids or times is data, not noise.
    return steady if "".join(steady).count(MASK) <= _FEW_MASKS else []


def _without_echo(line: str, action: str, *, has_other_lines: bool) -> str:
    if has_other_lines and len(line) <= _ECHOED_LINE_CHARS and line in action:
        return MASK
    for echo in values_of(action):
        if len(echo) >= 4:
            line = line.replace(echo, MASK)
    return line


def _remember(known: bytearray, hashes: list[bytes]) -> None:
    known += b"".join(hashes)
    del known[: -_REMEMBERED_LINES * _HASH_BYTES]
