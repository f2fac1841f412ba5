"""Loops in conversation: messages without calls that say nothing new."""

import re
from functools import lru_cache

from rapidfuzz import fuzz, process
from xxhash import xxh32_digest

from stallwatch.detect.loops import weights, wording
from stallwatch.detect.loops.call import Finding
from stallwatch.detect.loops.changes import Change, compare
from stallwatch.detect.loops.memory import Request, Talk
from stallwatch.detect.loops.unknown import is_unknown
from stallwatch.detect.loops.volatile import mask_volatile

_WORD = re.compile(r"\w+")
_QUESTION_MARKS = re.compile("[?\uff1f]")

_READ_CHARS = 2000
_REMEMBERED_WORDS = 200
_REMEMBERED_MESSAGES = 3
_SHORT_CHARS = 160

# Shares of new words up to which a message counts fully, and by half.
_NOTHING_NEW = 0.1
_LITTLE_NEW = 0.34
_ANNOUNCEMENT_WEIGHT = 0.35
_PERHAPS_UNANSWERED = 0.4


def learn_message(talk: Talk, text: str, similarity: float) -> float:
    """Remember a message and return the share of it that the agent has not said lately."""
    words = _content_words(text)
    new = {word: digest for word in words if talk.words.find(digest := xxh32_digest(word.encode())) < 0}
    talk.words += b"".join(sorted(new.values()))
    del talk.words[: -4 * _REMEMBERED_WORDS]
    novelty = len(new) / len(words) if new else 0.0
    short = text.lower() if len(text) <= _SHORT_CHARS else ""
    if any(any(map(str.isdigit, word)) for word in new):
        novelty = max(novelty, 0.5)  # A message that counts is getting somewhere.
    elif new and short:
        close = process.extractOne(short, talk.recent, scorer=fuzz.ratio, score_cutoff=similarity * 100)
        has_words = len(words) > 2 or short.isascii()
        if close and has_words and compare(short, close[0], similarity)[0] is Change.RETARGETED:
            novelty = max(novelty, 0.5)  # The same sentence about something else.
        elif close:
            novelty = min(novelty, _NOTHING_NEW)
    talk.recent = [*talk.recent, short][-_REMEMBERED_MESSAGES:]
    return novelty


def weigh_message(talk: Talk, text: str, request: Request, similarity: float) -> Finding:
    """Weigh a message of an agent that has made no informative call since its last message."""
    if not text.strip():
        return Finding("an empty turn", "empty_turns", 1.0)
    if is_unknown(text):
        return _news("its text is not known", None)
    novelty = learn_message(talk, text, similarity)
    weight = 1.0 if novelty <= _NOTHING_NEW else 0.5 if novelty <= _LITTLE_NEW else 0.0
    if request.replies > talk.replies:
        return _after_reply(talk, text, request, weight, novelty) if weight else _news("answers the user", novelty)
    if (
        len(text) <= _SHORT_CHARS
        and wording.ANNOUNCES.search(text.lower())
        and (weight or not wording.NUMBER.search(text))
    ):
        return Finding(
            "announces an action and takes none", "announcing", max(weight, _ANNOUNCEMENT_WEIGHT), novelty=novelty
        )
    if weight:
        return Finding("says nothing new", "repeated_message", weight, novelty=novelty)
    return _news("a new message", novelty)


def _after_reply(talk: Talk, text: str, request: Request, weight: float, novelty: float) -> Finding:
    reply, earlier_reply = _content_words(request.text), _content_words(request.previous_text)
    user_adds_nothing = reply <= earlier_reply and not is_unknown(request.text)
    if _QUESTION_MARKS.search(text) and (user_adds_nothing or not wording.OFFERS_MORE.search(text.lower())):
        # A user who answers in the same words again, or with one of the choices, has answered.
        was_answered = user_adds_nothing or reply & earlier_reply or reply & _content_words(text)
        weight *= 1 if was_answered or not talk.evidence.count else _PERHAPS_UNANSWERED
        return Finding("asks what was just answered", "repeated_question", weight, novelty=novelty)
    if user_adds_nothing and not wording.ASKS_AGAIN.search(request.text):
        return Finding("neither side says anything new", "repeated_message", weight, novelty=novelty)
    return _news("answers the user", novelty)


def _news(reason: str, novelty: float | None) -> Finding:
    return Finding(reason, keep=weights.AFTER_NEW_MESSAGE, novelty=novelty)


@lru_cache(maxsize=64)
def _content_words(text: str) -> frozenset[str]:
    if len(text) > _READ_CHARS:
        # The hash of the middle keeps apart long messages that share both ends.
        half = _READ_CHARS // 2
        text = f"{text[:half]} {int.from_bytes(xxh32_digest(text[half:-half].encode(errors='replace')))} {text[-half:]}"
    lower = text.lower()
    return frozenset(_WORD.findall(mask_volatile(lower) if len(text) <= _SHORT_CHARS else lower)) - wording.FILLER
