"""One tool call, prepared for judging, and what a judgement is."""

import msgspec
from xxhash import xxh32_intdigest

from stallwatch.config.detection import Rules, ToolRules
from stallwatch.detect.loops import actions, changes, results, weights
from stallwatch.detect.loops.changes import Change
from stallwatch.detect.loops.memory import Gauge, LoopMemory, Mark, Step, Track
from stallwatch.detect.loops.novelty import learn_lines
from stallwatch.detect.loops.results import Reading, Tone
from stallwatch.events import ToolCall

# Room for one lap of a cycle of ten with two asides after each call.
_MAX_STEPS = 32
_COMPARED_STEPS = 5
_CONTEXT_CHARS = 1200
_CONTEXT_PER_RESULT = 500

# The hash of arguments or a result that are not known. It matches nothing.
UNKNOWN = 0


class Finding(msgspec.Struct, gc=False):
    """What one call means. It adds `weight` to the evidence, or leaves the share `keep` of it."""

    reason: str
    pattern: str | None = None
    weight: float = 0.0
    like: Step | None = None
    keep: float = 1.0
    novelty: float | None = 0.0
    gauge: Gauge | None = None


def hash_text(text: str, seed: int) -> int:
    return xxh32_intdigest(text.encode(errors="replace"), seed) or 1


def hash_action(track: Track, tool: str, action: str | None) -> int:
    return UNKNOWN if action is None else hash_text(f"{tool}\n{action}", track.seed)


class Call:
    """A call beside the memory of its agent. What is costly to know about it is worked out only when asked."""

    __slots__ = (
        "_reading",
        "action",
        "event",
        "memory",
        "rules",
        "seconds_since_last",
        "step",
        "text",
        "tool_rules",
        "track",
    )

    def __init__(
        self, event: ToolCall, mark: Mark, memory: LoopMemory, track: Track, rules: Rules, tool_rules: ToolRules
    ) -> None:
        self.event, self.memory, self.track, self.rules, self.tool_rules = event, memory, track, rules, tool_rules
        self.action = action = actions.canonical_args(event.args, tool_rules.ignore_args)
        self.text = text = results.result_text(event.result, actions.nonces_of(event.args, tool_rules.ignore_args))
        self.seconds_since_last = memory.last_at - track.last_call_at if track.last_call_at else 0.0
        self.step = Step(
            mark=mark,
            seed=track.seed,
            tool=event.tool[:64],
            action=hash_action(track, event.tool, action),
            outcome=UNKNOWN if text is None else hash_text(text, event.status != "ok"),
            response=track.response.seq if track.response else mark.seq,
            changes_before=track.changes,
            gist=actions.gist_of(action) if action else "",
        )
        self._reading: Reading | None = None

    @property
    def reading(self) -> Reading:
        if self._reading is None:
            self._reading = results.read(self.text or "", self.event.status != "ok")
        return self._reading

    @property
    def has_failed(self) -> bool:
        """Whether the call failed, or reports that its target is still missed."""
        reading = self.reading
        return reading.tone is Tone.FAILED or reading.tone is Tone.MISSING or bool(reading.gap)

    def remember(self) -> None:
        steps = self.memory.steps
        steps.append(self.step)
        if len(steps) > _COMPARED_STEPS:
            steps[-_COMPARED_STEPS - 1].gist = ""
            del steps[:-_MAX_STEPS]

    def learn(self) -> float:
        """Remember the result's lines and return the share of them that was new."""
        return learn_lines(self.memory.lines, self.text or "", self.track.seed, self.step.gist)

    def news(self, novelty: float, reason: str = "new information") -> Finding:
        memory, track = self.memory, self.track
        memory.news += 1
        memory.context = f"{memory.context}\n{(self.text or '')[:_CONTEXT_PER_RESULT]}"[-_CONTEXT_CHARS:]
        track.pace += (self.seconds_since_last - track.pace) / 3
        return Finding(reason, keep=weights.AFTER_NEWS, novelty=novelty)

    def steps_after(self, earlier: Step) -> list[Step]:
        """The same agent's calls since `earlier`, latest first."""
        later = []
        for known in reversed(self.memory.steps):
            if known is earlier:
                break
            if known.seed == earlier.seed:
                later.append(known)
        return later

    def is_bare_retry(self, earlier: Step) -> bool:
        """Whether the agent has done nothing new since it last made this call."""
        return all(known.is_aside or known.sightings > 1 for known in self.steps_after(earlier))

    def same_outcome(self) -> Step | None:
        """The agent's latest call that had this result, whatever it asked."""
        step = self.step
        for known in reversed(self.memory.steps):
            is_same = known.outcome == step.outcome or known.steady_outcome == step.steady_outcome != UNKNOWN
            if is_same and known.seed == step.seed:
                return known
        return None

    def closest(self) -> tuple[Change, tuple[str, ...], Step | None]:
        # An accepted action matters only as the twin of the one just before it, and comparing is slow.
        steps = self.memory.steps[-2 if self.reading.tone is Tone.ACK else -_COMPARED_STEPS :]
        return closest_step(steps, self.track, self.step.tool, self.step.gist, self.rules.similarity)

    def is_next_item(self, words: tuple[str, ...], earlier: Step) -> bool:
        """Whether these new words count on, or come from something that the agent read. A nonce does neither."""
        memory, track = self.memory, self.track
        if not actions.is_prose(self.step.gist) and any(changes.counts_on(word, earlier.gist) for word in words):
            # Trying the next number after an error is guessing, not a list.
            track.works_through_list = not self.has_failed
            return True
        # A word from the result that keeps coming back, or from an earlier try, is a rewording and not the next item.
        used = "\n".join([self.reading.masked, *(known.gist for known in memory.steps[-_COMPARED_STEPS:])]).lower()
        if all(changes.stands_in(word, used) for word in words):
            track.works_through_list = False
        elif not track.works_through_list:
            sources = f"{memory.request.text}\n{memory.context}".lower()
            track.works_through_list = all(changes.names_something_in(word, sources) for word in words)
        return track.works_through_list


def closest_step(
    steps: list[Step], track: Track, tool: str, gist: str, similarity: float
) -> tuple[Change, tuple[str, ...], Step | None]:
    """How a call differs from the closest of the agent's last few calls."""
    closest: tuple[Change, tuple[str, ...], Step | None] = (Change.UNRELATED, (), None)
    for known in reversed(steps[-_COMPARED_STEPS:]):
        if known.tool == tool and known.seed == track.seed and known.gist and known.gist != gist:
            change, words = changes.compare(gist, known.gist, similarity)
            if change is Change.RESPELLED or change is Change.REWORDED:
                return change, words, known
            if change is Change.RETARGETED and closest[2] is None:
                closest = change, words, known
    return closest
