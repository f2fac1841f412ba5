"""Reduces a sentence to its gist, so that one pattern covers every wording of a sense.

"You're obliged to invoke load_user before replying" becomes "you are MUST CALL TOOLNAME BEFORE REPLY ".
Concepts are in capitals, other words in lower case, and each is followed by one space.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from stallwatch.lint.vocabulary import CONCEPTS, READING_VERBS, SAVING_VERBS, STATE_NOUNS, WRITING_VERBS

_WORD_OF_A_CLAUSE = r"(?:[^\s,;:]+ )"
_TOKEN = re.compile(
    r"\$?\d+(?:\.\d+)?(?!\w)"
    r"|[^\W_]+(?:(?:_+|\.(?=[a-z]))[^\W_]+)*(?:_\*)?(?:'{1,2}[a-zA-Z]{1,2}\b)?"
    r"|[,;:%±]|\+/?-|(?P<dash>[\u2013\u2014]|\s--?\s)"
)
_CONTRACTIONS = {"t": "not", "re": "are", "ve": "have", "ll": "will", "d": "would", "m": "am"}
_IRREGULAR = {"can't": "can not", "cannot": "can not", "won't": "will not", "it's": "it is", "dont": "do not"}
_LIMIT_SETTING = re.compile(r"max(?:imum)?_(?:attempts|tries|retries|iterations|rounds)")
_CAMEL_CASE = re.compile(r"[a-z]{3,}(?:[A-Z][a-z]{2,})+")
_CONCEPT = re.compile("|".join(f"(?P<{name}>{words}) " for name, words in CONCEPTS.items()) + r"|\S+ ")


@dataclass(frozen=True)
class Gist:
    text: str
    # Where each word of `text` starts in the sentence.
    offsets: list[int]

    def offset_at(self, position: int) -> int:
        return self.offsets[self.text.count(" ", 0, position)]


def gist_of(sentence: str) -> Gist:
    words = [
        (word, token.start()) for token in _TOKEN.finditer(sentence.replace("\u2019", "'")) for word in _words(token)
    ]
    gist, offsets, index = [], [], 0
    for found in _CONCEPT.finditer("".join(f"{word} " for word, _ in words)):
        gist.append(f"{found.lastgroup} " if found.lastgroup else found[0])
        offsets.append(words[index][1])
        index += found[0].count(" ")
    return Gist("".join(gist), offsets)


def pattern(*alternatives: str) -> re.Pattern[str]:
    """Compile patterns over a gist. `~3 ` stands for up to three words of the same clause."""
    either = "|".join(
        re.sub(r"~(\d+) ", lambda gap: f"{_WORD_OF_A_CLAUSE}{{0,{gap[1]}}}?", text) for text in alternatives
    )
    return re.compile(rf"(?<!\S)(?:{either})")


def _words(token: re.Match[str]) -> Iterator[str]:
    word = unicodedata.normalize("NFKC", token[0]).lower().replace("''", "'")
    stem, _, ending = word.partition("'")
    if token["dash"]:
        yield ";"
    elif _LIMIT_SETTING.fullmatch(word):
        yield from word.split("_")
    elif word in _IRREGULAR:
        yield from _IRREGULAR[word].split()
    elif ending in _CONTRACTIONS:
        yield from (stem.removesuffix("n") if ending == "t" else stem, _CONTRACTIONS[ending])
    else:
        yield _identifier(token) or "".join(stem.split())


def _identifier(token: re.Match[str]) -> str | None:
    """The concept for a word that is written as code."""
    name, before, after = token[0], token.string[: token.start()], token.string[token.end() :]
    if _CAMEL_CASE.fullmatch(name):
        name = re.sub(r"(?=[A-Z])", "_", name)
    if "_" not in name and not after.startswith("()") and not (before.endswith("`") and after.startswith("`")):
        return None
    parts = set(re.split(r"[_.]", name.lower()))
    if parts & READING_VERBS:
        return "TOOLNAME"
    if parts & SAVING_VERBS or (parts & WRITING_VERBS and parts & STATE_NOUNS):
        return "SAVETOOL"
    return "TOOLNAME" if parts & (WRITING_VERBS | {"tool"}) else "NAME"
