"""Measures a tool call against what its agent has done and seen. Nothing here writes to the memory."""

from itertools import pairwise

import msgspec
from rapidfuzz import fuzz, process

from stallwatch.detect.loops import hints
from stallwatch.detect.loops.actions import Variation, aims_alike, measure_variation, read_action
from stallwatch.detect.loops.memory import COMPARED_STEPS, UNKNOWN, LoopMemory, Mark, Step, Track
from stallwatch.detect.loops.results import Numbers, Result, Trend, measure_numbers, measure_result
from stallwatch.detect.loops.text import NUMBER, result_text
from stallwatch.events import ToolCall
from stallwatch.events.notices import is_notice

# A stock phrase before a call says nothing of the agent's thinking, so only longer messages are compared.
SHORTEST_REASONING = 80
OPENING_CHARS = 200
CLOSING_CHARS = 120
_CALLS_IN_A_MEAN = 8
_SHORTEST_PAGE = 150
_SHORTEST_LINE = 8
# So many new lines are news however much that is known surrounds them, as with the next page of a site.
_LINES_OF_NEWS = 20
_NO_VARIATION = Variation()


class Measures(msgspec.Struct, gc=False):
    """What the model weighs, each from 0 to 1. `weights.py` has two numbers for each."""

    bias: float = 1.0

    # The same call with the same result, and what the agent has done since the last time.
    repeat: float = 0.0
    # The second look at some content, which is often a check or follows a summary.
    second_look: float = 0.0
    change_since: float = 0.0
    news_since: float = 0.0

    # The action is an earlier one; is one but for its numbers and ids; is like one; rewords one.
    same_action: float = 0.0
    same_template: float = 0.0
    similar_action: float = 0.0
    reworded: float = 0.0
    # Its new part: how many words; in the slot that the last call varied; and where that comes from.
    fresh_words: float = 0.0
    counts_on: float = 0.0
    listed: float = 0.0
    handed_out: float = 0.0

    # The result is an earlier one; is the last call's; is like an earlier one; has new lines, and how many.
    same_result: float = 0.0
    unchanged: float = 0.0
    similar_result: float = 0.0
    shows_new: float = 0.0
    new_lines: float = 0.0
    # Its numbers move without a trend: at all, for the same call, or short of a target. Or they only go up.
    wanders: float = 0.0
    same_call_wanders: float = 0.0
    misses_target: float = 0.0
    counts_up: float = 0.0
    # What kind of result it is.
    failed: float = 0.0
    not_found: float = 0.0
    success: float = 0.0
    brief: float = 0.0
    echoes_call: float = 0.0
    error_echoes_call: float = 0.0
    # It is about the call's new word, as with the next package or path.
    echoes_new_word: float = 0.0

    # A new action that shows known content again; meets a known error; or gets nothing where there was content.
    rereads: float = 0.0
    fails_again: float = 0.0
    ran_dry: float = 0.0
    # The few words with which several tools answer, though they can say more: a refusal in any language.
    refused: float = 0.0
    # A new action that is acknowledged, and one that only says a sentence.
    accepted: float = 0.0
    remark: float = 0.0
    # The agent's reasoning before the call opens, or closes, like what it said lately.
    same_opening: float = 0.0
    same_closing: float = 0.0

    # Running means over about the agent's last eight calls.
    refused_lately: float = 0.0
    same_opening_lately: float = 0.0
    same_closing_lately: float = 0.0


class Call:
    """One call beside the memory of its agent."""

    def __init__(
        self, event: ToolCall, mark: Mark, memory: LoopMemory, track: Track, ignore_args: tuple[str, ...]
    ) -> None:
        self.event, self.memory, self.track = event, memory, track
        self.gap = max(mark.ts - track.last_call_at, 0.0) if track.last_call_at else 0.0
        self.earlier = memory.steps if len(memory.tracks) == 1 else [s for s in memory.steps if s.seed == track.seed]
        self.action = action = read_action(event.tool, event.args, memory, ignore_args)
        response = (track.open_response or mark).step
        self.step = Step(mark, track.seed, event.tool[:64], response, action.digest, action.template, gist=action.gist)
        self.step.failed = event.status != "ok"
        self.measures = Measures()
        # The latest call that asked the same, and those since; one that had the same result too; the one most like it.
        self.same, self.since_same = self._find_same()
        self.twin: Step | None = None
        self.like: Step | None = None
        self.shown = None if is_notice(event.result) else result_text(event.result)
        self.result: Result | None = None
        self.numbers: Numbers | None = None
        self.variation = _NO_VARIATION
        self.trend: Trend = "still"
        self.novelty: float | None = None
        self.has_new_picture = False
        if self.shown is not None:
            self.result = measure_result(self.shown, self.step, self.earlier, memory, action.nonces)
            self._compare_result(self.result)
        elif self.same and is_notice(event.result):
            self._take_result_of(self.same)
        if self.result:
            self._classify(self.result)
            self._fill_in_measures(self.result)
        self._compare_reasoning(track.response_text)
        measures = self.measures
        now = measures.refused, measures.same_opening, measures.same_closing
        self.means = [mean + (new - mean) / _CALLS_IN_A_MEAN for mean, new in zip(track.means, now, strict=True)]
        measures.refused_lately, measures.same_opening_lately, measures.same_closing_lately = self.means

    @property
    def ends(self) -> str:
        """The result, or the ends of a long one, in lower case."""
        return self.result.ends if self.result else ""

    @property
    def nears_an_end(self) -> bool:
        return self.trend == "advances" and bool(self.step.count or (self.numbers and self.numbers.has_an_end))

    def took_as_long_as_it_asked(self) -> bool:
        """Whether the call lasted as long as one of its arguments says, as a sleep or a wait that runs out does."""
        took = (self.event.duration_ms or 0) / 1000
        values = (self.action.arguments or {}).values() if took >= (5 if self.step.has_content else 1) else ()
        limits = [float(value) for value in values if value.isascii() and value.isdecimal()]
        # Milliseconds are given in round numbers, unlike a position on a screen.
        limits += [limit / 1000 for limit in limits if limit % 100 == 0]
        return any(0.85 < took / limit < 1.2 for limit in limits if limit)

    def aims_alike(self) -> bool:
        step = self.step
        alike = (known for known in self.earlier[-COMPARED_STEPS:] if known.template == step.template)
        return any(aims_alike(step.gist, known.gist) for known in alike)

    def is_the_same_page(self) -> bool:
        """Whether a long result is the last one again, but for noise and the call's own numbers."""
        if not (self.result and self.earlier and len(self.result.text) > _SHORTEST_PAGE) or self.step.failed:
            return False
        last, step = self.earlier[-1], self.step
        is_echo = self.numbers is not None and self.trend == "still"
        return last.wording == step.wording and not self.has_new_picture and (is_echo or last.steady == step.steady)

    def earlier_version(self) -> Step | None:
        """A failed call that differed only in a number, with other work since: `try_2.py` before `try_3.py`."""
        if not (self.step.failed and self.variation.counts_on):
            return None
        alike = next((known for known in reversed(self.earlier) if known.template == self.step.template), None)
        return alike if alike and alike.failed and alike is not self.earlier[-1] else None

    def gives_the_same_reason(self) -> bool:
        """Whether the agent says what it said lately, with no new number. That is its own report of what it saw."""
        measures, track = self.measures, self.track
        if min(measures.same_opening, measures.same_closing) < 0.5:
            return False
        said = f"{track.response_text[:OPENING_CHARS]} {track.response_text[-CLOSING_CHARS:]}"
        return set(NUMBER.findall(said)) <= set(NUMBER.findall(" ".join(track.openings + track.closings)))

    def _compare_reasoning(self, text: str) -> None:
        measures, track = self.measures, self.track
        # A stock sentence that names the call's new word is about that word.
        is_stock = any(word in text.lower() for word in self.variation.new_words)
        if len(text) > SHORTEST_REASONING and track.openings and not is_stock:
            measures.same_opening = _likeness(text[:OPENING_CHARS], track.openings)
            measures.same_closing = _likeness(text[-CLOSING_CHARS:], track.closings)

    def _find_same(self) -> tuple[Step | None, list[Step]]:
        action = self.step.action
        for at in range(len(self.earlier) - 1, -1, -1):
            if self.earlier[at].action == action != UNKNOWN:
                return self.earlier[at], self.earlier[at + 1 :]
        return None, []

    def _take_result_of(self, same: Step) -> None:
        """The guard refused the call, so it would have had the result that it had before."""
        self.step = msgspec.structs.replace(same, mark=self.step.mark, response=self.step.response, gist=self.step.gist)
        self.twin = self.like = same
        self.result, self.novelty = (
            Result("", "", same_wording=True, frame=self.memory.frame, edges=self.memory.edges),
            0.0,
        )
        self.measures.same_result = 1.0

    def _compare_result(self, result: Result) -> None:
        step, same = self.step, self.same
        equal = [known for known in self.earlier if known.exact == step.exact or known.steady == step.steady != UNKNOWN]
        # A picture is known only by its bytes or its digest, which look like noise.
        if equal and equal[-1].exact != step.exact and not step.failed and self._answers_in_pictures(result):
            equal = [known for known in equal if known.exact == step.exact]
            self.has_new_picture = not equal
        self.twin = next((known for known in reversed(equal) if known.action == step.action != UNKNOWN), None)
        self.like = self.twin or (equal[-1] if equal else None)
        if result.masked and not self.twin and not self.has_new_picture:
            self.numbers = measure_numbers(result, step, same, self.memory, self.track.calls)
        if numbers := self.numbers:
            self.trend = "still" if numbers.trend == "ticks" else numbers.trend
            if same and same.wording == step.wording and self._only_noise_moved(numbers):
                self.twin, self.like, self.trend = same, same, "still"
        if same and step.count == same.count + 1 > 1 and self.since_same and not self.twin:
            self.trend = "advances"
        self.measures.same_result = self.like is not None
        self.novelty = 0.0 if self.like or result.same_wording else result.novelty
        if same and not (self.novelty or self.like or self.has_new_picture) and self.trend == "still":
            self.novelty = 0.01  # Known lines in a new combination: what the call looks at has changed.

    def _answers_in_pictures(self, result: Result) -> bool:
        """A tool that has had other things to say answers in words, and its picture is an extra. A move is shown."""
        if not hints.PICTURE.search(result.ends):
            return False
        step = self.step
        own = (known for known in self.earlier if known.tool == step.tool and not known.failed)
        has_words = any(known.has_content and known.wording != step.wording for known in own)
        return not has_words or hints.is_move(step.gist, "")

    def _only_noise_moved(self, numbers: Numbers) -> bool:
        """A clock is noise, and a count of all tries. So is what moves in a bare retry, unless it nears an end."""
        is_one_count = numbers.trend == "counts" and len(numbers.gauge.values) == 1
        if is_one_count and any(known.answer == self.step.answer != "" for known in self.since_same):
            return True
        is_bare_retry = self.step.failed and all(known.kind in ("aside", "repeat") for known in self.since_same)
        return numbers.trend == "ticks" or (is_bare_retry and not (numbers.has_an_end and numbers.trend == "advances"))

    def _classify(self, result: Result) -> None:
        step, tone = self.step, result.tone
        step.echoes_call = result.echoes_call
        self.measures.refused = self._is_refusal(result)
        is_little = result.novelty < 0.5 and (step.failed or result.new_lines < _LINES_OF_NEWS)
        is_known = not self.novelty or is_little or (result.similarity > 0.5 and (step.failed or tone.not_found))
        if self.same and self.same.failed and not step.failed:
            step.kind = "news"
        elif not (step.failed or step.has_content or self.trend == "advances") and self._sleeps():
            step.kind, step.waits = "aside", True
        elif not step.failed and self.action.is_note() and not (self.same and self.novelty):
            step.kind = "aside"
        elif not is_known or self.trend == "advances" or (self.trend == "varies" and not step.failed):
            step.kind = "news"
        elif self.twin:
            step.kind = "repeat"
        elif not self.same and step.action != UNKNOWN:
            self.variation = variation = measure_variation(step, self.earlier[-COMPARED_STEPS:], self.memory)
            step.slot, step.is_listed, step.is_one_more = variation.slot, variation.is_listed, variation.is_one_more
            self.like = self.like or variation.closest
            is_written = self._shows_what_it_wrote(result)
            is_acknowledged = not (step.failed or tone.not_found) and (tone.success or not step.has_content)
            is_acknowledged |= is_written
            is_other_id = variation.is_nonce and not variation.is_handed_out
            is_new = variation.fresh_words or variation.counts_on or variation.is_listed or is_other_id
            is_new = is_new or variation.keeps_stride or is_written
            # The rows of a batch can be in any order.
            is_new = is_new or (variation.is_other_number and result.echoes_call and not variation.is_handed_out)
            # Another question that gets another id may have asked for just that.
            if variation.fresh_words and not variation.is_rewording and self.like and len(result.text) < 200:
                is_acknowledged |= not step.failed and self.like.exact != step.exact and self.like.steady == step.steady
            if (
                is_acknowledged
                and is_new
                and not (self.measures.refused or self._ran_dry() or self._misses_target(result))
            ):
                step.kind = "remark" if self.action.is_sentence() else "change"

    def _shows_what_it_wrote(self, result: Result) -> bool:
        """Whether a line from inside a long argument stands in a result that has not come before, as after an edit."""
        if self.step.failed or self.measures.same_result:
            return False
        lines = (line.strip() for line in self.step.gist.split("\r")[1:])
        return any(len(line) >= _SHORTEST_LINE and line in result.text for line in lines)

    def _sleeps(self) -> bool:
        gist = self.step.gist[:40].lower()
        return bool(hints.SLEEP.search(gist) or hints.DURATION_NAME.fullmatch(gist)) or self.took_as_long_as_it_asked()

    def _ran_dry(self) -> bool:
        """Whether only a position has moved on, in a call that gave content before and now gives none."""
        step = self.step
        alike = [known for known in self.earlier if known.template == step.template]
        is_dry = not (step.has_content or self.same or self.variation.new_words)
        had_content = any(known.has_content and known.kind == "news" and not known.failed for known in alike)
        # Where content and none take turns, the tool only answers in two ways.
        return (
            is_dry and had_content and not any(not one.has_content and two.has_content for one, two in pairwise(alike))
        )

    def _misses_target(self, result: Result) -> bool:
        """Whether a gap does not close, or numbers wander in a failure or under a request to go on until they fit."""
        variation = self.variation
        if self.novelty or self.twin or self.trend == "advances" or (variation.is_listed and not variation.counts_on):
            return False
        is_open_ended = not variation.counts_on and hints.OPEN_ENDED.search(self.memory.request.text)
        return bool(result.gap or (self.trend == "wanders" and (self.step.failed or is_open_ended)))

    def _is_refusal(self, result: Result) -> bool:
        step = self.step
        if (
            not (self.measures.same_result and step.answer)
            or step.has_content
            or step.echoes_call
            or result.tone.success
        ):
            return False
        own = [known for known in self.earlier if known.tool == step.tool and not known.failed]
        is_shared = any(known.tool != step.tool and known.steady == step.steady for known in self.earlier)
        return is_shared and any(known.has_content or known.echoes_call for known in own)

    def _fill_in_measures(self, result: Result) -> None:
        step, measures, track = self.step, self.measures, self.track
        if self.twin and self.twin.mark.step > track.since:
            step.sightings = self.twin.sightings + 1
            between = {known.kind for known in self.earlier if known.mark.step > self.twin.mark.step}
            measures.repeat = 1.0
            measures.second_look = step.sightings == 2 and step.has_content and not step.failed and bool(between)
            measures.change_since, measures.news_since = "change" in between, "news" in between
        measures.same_action, measures.shows_new = self.same is not None, bool(self.novelty)
        measures.failed, measures.not_found, measures.success = step.failed, result.tone.not_found, result.tone.success
        measures.not_found = measures.not_found or (step.failed and not result.ends.strip())
        measures.brief, measures.echoes_call = not step.has_content, result.echoes_call
        measures.error_echoes_call = step.failed and result.echoes_call
        measures.similar_result = max(1 - result.novelty, result.similarity) if self.novelty else 1.0
        if self.novelty and step.has_content and not step.failed:
            measures.new_lines = min(result.new_lines / 8, 1.0)
        if step.kind != "news":
            self._fill_in_for_stale(result)

    def _fill_in_for_stale(self, result: Result) -> None:
        step, measures, variation, earlier = self.step, self.measures, self.variation, self.earlier
        measures.same_template = result.is_familiar
        measures.similar_action = 1.0 if self.same else variation.similarity
        measures.reworded, measures.fresh_words = variation.is_rewording, min(variation.fresh_words / 3, 1.0)
        # An error that names a part of the call, and is the same for the next number, is not about that number.
        blames_the_rest = step.failed and step.echoes_call and self.like is not None and self.like.exact == step.exact
        is_no_item = (blames_the_rest and not result.tone.not_found) or self.is_the_same_page()
        measures.counts_on = variation.counts_on and not is_no_item
        measures.echoes_new_word = step.echoes_call and any(
            word in line != word for word in variation.new_words for line in result.ends.split("\n")
        )
        measures.listed, measures.handed_out = variation.is_listed, variation.is_handed_out
        measures.wanders, measures.counts_up = self.trend == "wanders", self.trend in ("rises", "counts")
        measures.accepted, measures.remark = step.kind in ("change", "remark"), step.kind == "remark"
        measures.ran_dry = self._ran_dry()
        measures.same_call_wanders, measures.misses_target = (
            measures.wanders * measures.same_action,
            self._misses_target(result),
        )
        # A count of tries rises by itself. A line number that rises after an edit is another fault.
        is_edited = self.trend == "rises" and any(known.kind == "change" for known in self.since_same)
        is_still = self.trend == "still" or (step.failed and measures.counts_up and not is_edited)
        if is_still and not self.has_new_picture:
            measures.unchanged = step.has_content and bool(earlier) and earlier[-1].wording == step.wording
            # A position that can be found in what was read is no item of a list.
            is_next_item = measures.counts_on or (
                variation.is_listed and (variation.fresh_words or measures.same_result or measures.not_found)
            )
            if not (self.twin or is_next_item or measures.accepted):
                measures.rereads = measures.similar_result**4 * (step.has_content and not step.failed)
                measures.fails_again = measures.similar_result**4 * (step.failed and not measures.not_found)


def _likeness(text: str, earlier: list[str]) -> float:
    """Any two texts in one language are about half alike, so that is 0."""
    closest = process.extractOne(text, earlier, scorer=fuzz.ratio, score_cutoff=50)
    return (closest[1] - 50) / 50 if closest else 0.0
