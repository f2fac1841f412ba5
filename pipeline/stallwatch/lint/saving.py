"""Recognises an order to save state, and the two safeguards that keep such a prompt out of a loop."""

from stallwatch.lint.concepts import pattern
from stallwatch.lint.sentences import Sentence

_STATE = (
    "(?:state|progress|memory|memories|profile|preferences?|context|session|conversation|checkpoint|facts?|goals?"
    "|(?:user|their|customer|EVERY) (?:\\w+ )?(?:REPLY|details?|information|info|data|name)|what (?:you|the user|they))"
)
_IMPERATIVE = r"(?:^|(?<=[,;:] )|(?:MUST|ALWAYS|should|and|then|please|\w+ly|remember to) )"
_SAVES = pattern(
    r"(?:CALL|USE|with|via) ~3 SAVETOOL ",
    r"(?:CALL|USE) (?:the |your )?(?:SAVE|memory) (?:TOOL|FUNCTION) ",
    rf"{_IMPERATIVE}SAVE (?!~3 in memory )~3 {_STATE} ",
    rf"{_IMPERATIVE}(?:SAVE|write|commit|add) ~6 (?:to|in(?! memory)|into) "
    r"(?:(?:your|the|long|term|persistent) )*(?:memory|state|profile) ",
    rf"{_IMPERATIVE}update (?:the|your|their) (?:\w+ )?(?:memory|profile|saved state|session state) ",
    rf"{_IMPERATIVE}SAVE ~6 (?:USE|with|via|by CALL) ~3 (?:TOOL|TOOLNAME) ",
    rf"(?:CALL|USE) ~3 (?:TOOL|TOOLNAME|NAME) to SAVE ~3 {_STATE} ",
    rf"{_STATE} MUST (?:ALWAYS )?be SAVE ",
)
_DENIED = pattern(r"(?:NOT|FORBIDDEN|WITHOUT|can) ~5 (?:SAVE|SAVETOOL) ")
# A save that the user has to ask for can happen neither in the greeting nor twice in a row.
_ON_REQUEST = pattern(r"IF ~3 (?:asks?|asked|REQUEST|requested|tells you to|wants?) ")
_INSISTS = pattern(r"NOT (?:SKIP|~4 WITHOUT) ")

_A_CALL = "(?:TOOL|TOOLUSE|FUNCTION|TOOLNAME|SAVETOOL|SAVE|CALL(?! (?:the )?(?:user|customer|them)))"
_NO_TOOLS = pattern(
    rf"(?:NOT|WITHOUT|SKIP|FORBIDDEN|hold off) ~5 {_A_CALL} ",
    rf"{_A_CALL} ~4 (?:NOT|FORBIDDEN|optional|unnecessary|off|free|disabled) ",
    r"(?:text|words) (?:ONLY|alone) |(?:ONLY|plain) (?:with |in )?text ",
    r"(?:except|exception|exempt|excluding|apart from|other than|aside from|NOT apply) ",
    rf"{_A_CALL} ~3 ONLY after |ONLY {_A_CALL} ~3 after ",
)
_GREETING = pattern("GREETING ")
_NO_EXCEPTION = pattern(r"(?:REGARDLESS|including|includes) ~4 GREETING ", r"NOT (?:an )?(?:exception|exempt) ")

_SAVING = pattern("(?:SAVE|SAVETOOL) ", r"(?:after|once) ~4 (?:TOOL|TOOLUSE|CALL|updating|writing) ")
_STOPS = pattern(
    r"(?<!NOT )(?:stop|halt|finish|yield) (?!IF (?!~3 (?:SAVE|SAVETOOL|done) ))",
    r"(?:end|ends|conclude) (?:your|the) (?:REPLY|conversation|session|task) ",
    r"(?:you are|(?:REPLY|task|job|conversation) is) (?:done|finished|over|complete) ",
    r"(?:wait for|await|hand (?:control )?back|return control) ",
    r"NOT ~6 (?:again|twice|more|keep|continue|further|another|additional|other|repeat) ",
    r"(?:ONLY|exactly|just|at most) (?:\w+ ){0,2}(?:once|one) |once (?:per|ONLY) |(?:SAVE|SAVETOOL) once ",
    r"(?:after|once|IF) ~5 (?:SAVE|SAVETOOL) ~3 (?:, )?(?:\w+ )?(?:REPLY|confirm|tell the user) ",
)


def saves_state(sentence: Sentence) -> int | None:
    """Where in the sentence the order starts, or None."""
    gist = sentence.gist.text
    found = _SAVES.search(gist)
    if not found or _ON_REQUEST.search(gist) or (_DENIED.search(gist[: found.end()]) and not _INSISTS.search(gist)):
        return None
    return sentence.gist.offset_at(found.start())


def exempts_greeting(sentences: list[Sentence]) -> bool:
    return any(
        _GREETING.search(passage)
        and _NO_TOOLS.search(gist)
        and not (_INSISTS.search(gist) or _NO_EXCEPTION.search(gist))
        for gist, passage in _in_context(sentences)
    )


def stops_after_saving(sentences: list[Sentence]) -> bool:
    return any(_SAVING.search(passage) and _STOPS.search(gist) for gist, passage in _in_context(sentences))


def _in_context(sentences: list[Sentence]) -> list[tuple[str, str]]:
    """Each gist, and the same with what it may refer to: its lead-in and the sentence before."""
    return [
        (sentence.gist.text, "".join(part.gist.text for part in (sentence.lead_in, previous, sentence) if part))
        for previous, sentence in zip([None, *sentences], sentences, strict=False)
    ]
