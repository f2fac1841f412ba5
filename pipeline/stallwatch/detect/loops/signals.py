"""The harness's own signals: `progress` that does not rise, and a `state` that is entered again and again."""

import re
from typing import Any

from rapidfuzz import fuzz
from xxhash import xxh32_intdigest

from stallwatch.detect.loops import wording
from stallwatch.detect.loops.memory import Mark, Signals
from stallwatch.detect.loops.trends import is_trending
from stallwatch.detect.loops.unknown import is_unknown
from stallwatch.detect.loops.volatile import mask_volatile
from stallwatch.events.values import as_text

# These count turns, which pass whether or not the agent gets anywhere.
_TURN_COUNTERS = re.compile(
    r'"_?(?:n_|num_)?(?:turn|iteration|tick|round|clock|ts|timestamp)s?(?:_?(?:count|no|number|index))?":[\d.]+'
)
# In a small state `step` is the place in a procedure. Beside many fields that stand still, it counts turns too.
_STEP = re.compile(r'"step":\d+')
_FIELDS_BESIDE_STEP = 5
_REMEMBERED_STATES = 12
_COMPARED_STATES = 4
_COMPARED_CHARS = 300
_VERY_SIMILAR = 90


def note_progress(signals: Signals, progress: float, min_per_turn: float, mark: Mark, *, is_waiting: bool) -> bool:
    """Count the turns since `progress` last rose at the minimum rate. True if it has just done so."""
    best = signals.progress
    has_risen = (
        best is not None and progress > best and progress - best >= min_per_turn * (signals.slow_turns + 1) - 1e-12
    )
    # A fall to the start is a new stage that is measured from there.
    if best is None or has_risen or progress == 1 or progress <= best - 0.5:
        signals.progress, signals.progress_onset, signals.slow_turns = progress, mark, 0
    else:
        signals.slow_turns += not is_waiting
    return has_risen


def note_state(signals: Signals, state: Any, mark: Mark, news: int) -> None:
    """Count the turns in a row whose state is the same as a recent one, or very like it."""
    text = as_text(state)
    if is_unknown(text):
        return
    if isinstance(state, dict) and len(state) >= _FIELDS_BESIDE_STEP:
        text = _STEP.sub("", text)
    text = mask_volatile(_TURN_COUNTERS.sub("", text.lower()))
    digest = xxh32_intdigest(text.encode(errors="replace"))
    # While calls bring news, a state that differs in one word has moved on to the next item.
    has_news, signals.news = news > signals.news, news
    has_moved_on = has_news and _letters(text) not in map(_letters, signals.state_texts)
    if digest in signals.states or (not has_moved_on and _is_like_recent(text, signals.state_texts)):
        signals.revisits += 1
    else:
        signals.revisits, signals.state_onset = 0, mark
    signals.states = [*(known for known in signals.states if known != digest), digest][-_REMEMBERED_STATES:]
    signals.state_texts = [*signals.state_texts, text if len(text) <= _COMPARED_CHARS else ""][-_COMPARED_STATES:]


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))


def _is_like_recent(text: str, recent: list[str]) -> bool:
    if len(text) > _COMPARED_CHARS or not any(fuzz.ratio(text, known) >= _VERY_SIMILAR for known in recent):
        return False
    # A state that grows, shrinks or counts is similar to the last one and is progress all the same.
    series = [*recent, text]
    numbers = [[float(number.replace(",", "")) for number in wording.NUMBER.findall(known)] for known in series]
    columns = [[float(len(known)) for known in series], *map(list, zip(*numbers, strict=False))]
    return not any(column[-1] != column[-2] and _is_monotonic(column) for column in columns)


def _is_monotonic(values: list[float]) -> bool:
    return values in (sorted(values), sorted(values, reverse=True)) and is_trending(values)
