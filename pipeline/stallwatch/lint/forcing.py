"""Recognises a sentence that demands a tool call whatever the situation.

That takes a demand (an order, a declaration, a ban on doing without, or a penalty) which is not negated, and which
either holds for every turn or is limited to no case and no purpose.
"""

import re

from stallwatch.lint.concepts import pattern
from stallwatch.lint.sentences import Sentence
from stallwatch.lint.tool_phrases import A_CALL, ANY_TOOL, DETERMINERS, MAKE, NAMED_TOOL, USING_A_TOOL

_ADVERBS = (
    r"(?:(?:\w+ly|ALWAYS|MUST|first|also|still|then|now|ever|you|remember to|, REGARDLESS ~3 ,|REGARDLESS) ){0,3}"
)
_BY = r"(?:(?:starts?|begins?|open|REPLY|precede|be preceded) ~3 (?:by|with) )?"
_UNQUALIFIED = (
    "(?!(?:about|regarding|concerning|involving|related|relating|on|that (?!you|the user)|which|requiring|asking) )"
)
_A_TURN = rf"(?:(?:of|your|the|user|new|incoming|assistant|customer) ){{0,2}}(?:REPLY|REQUEST|step) {_UNQUALIFIED}"

# The kinds of demand.
_ORDER = pattern(
    rf"(?<!may )(?:MUST|ALWAYS|MANDATORY :) {_ADVERBS}{_BY}{USING_A_TOOL}",
    rf"{ANY_TOOL} (?:PROVIDED )?(?:are |is |should )?(?:MUST|ALWAYS) {_ADVERBS}(?:be|get) {_ADVERBS}(?:USE|CALL|made) ",
)
_DECLARATION = pattern(
    r"MANDATORY (?:: )?(?:TOOLUSE|TOOL (?:policy|rules?|protocol)) (?!(?:format|syntax|schema|parameters?|fields?) )",
    rf"(?:TOOLUSE |{USING_A_TOOL}|^{DETERMINERS}TOOL )(?:(?:PROVIDED|here|policy|BEFORE|on|in|EVERY|REPLY) ){{0,3}}"
    rf"(?:is|are|remains?|:|;) {_ADVERBS}MANDATORY ",
    r"^TOOLUSE MANDATORY $",
)
_BAN = pattern(
    r"(?:NOT|FORBIDDEN) (?:(?:ever|MUST|may|should|can|are|you|to|from|FORBIDDEN|,) ){0,4}SKIP "
    rf"(?:or \w+ )?(?:to )?{A_CALL}",
    r"(?:NOT|FORBIDDEN) ~5 (?:REPLY|GREETING|proceed|continue) ~6 (?:WITHOUT|UNTIL|BEFORE|UNLESS) "
    rf"(?:(?:first|you|have|having|had) ){{0,3}}{A_CALL}(?:(?:has|have|is|was) (?:been )?(?:CALL|USE|made) )?",
    rf"{ANY_TOOL} (?:MUST|may|can|should|are|is) (?:NOT|FORBIDDEN) (?:ever |to )?(?:be )?SKIP ",
    rf"(?:ONLY REPLY|REPLY ONLY) ~3 (?:after|once|by|with|via|through) (?:(?:you|have|having) ){{0,2}}{A_CALL}",
)
_PENALTY = pattern(
    r"(?:SKIP|NOT(?= CALL | USE | making )|IF you (?:do |ever )?(?:NOT|SKIP)|REPLY ~3 (?:WITHOUT|NOT)) (?:first |to )?"
    rf"{A_CALL}(?P<tail>(?:(?!NOT )[^\s;]+ ){{0,9}}?)(?:PENALTY|FORBIDDEN) ",
    rf"(?:PENALTY|FORBIDDEN) (?:to |for |: |IF you (?:do )?)?(?:SKIP|NOT|REPLY ~3 WITHOUT) (?:to |first )?{A_CALL}",
)
# A bare imperative is how every prompt names its tools, so it counts only when it holds for every turn.
_IMPERATIVE = pattern(
    rf"(?:^|(?<=[,;:] )|(?<=should )|(?<=will )|(?<=please )|(?<=and )|(?<=rule to )){_ADVERBS}{_BY}{USING_A_TOOL}",
    rf"(?:requires?|needs?|demands?|(?:starts|begins) with|(?<=REPLY )(?:includes|contains|involves)) {A_CALL}",
)

# What comes before a demand.
_DENIED = pattern(
    r"(?:NOT|FORBIDDEN|SKIP|WITHOUT|ONLY|rather than|instead of|whether|think|assume|feel|sometimes) ~5 $"
)
_HEDGED = pattern(r"(?:sometimes you|might|often|usually|either|(?:TOOL|FUNCTION) (?:that |which )?you) $")
_CASE = pattern(
    "(?:IF|UNLESS|^should) ",
    r"(?:^|(?<=: ))(?:for|to|in order to|BEFORE|after|once|while|during|on|upon|in(?! (?:addition|general|short) )) ",
)
_ANY_CASE = pattern(
    rf"(?:EVERY |each )?{_A_TURN}(?:(?:to|the|user|EVERY|REQUEST) )*(?:$|[,:]|you |MUST |ALWAYS |CALL |USE )",
    r"(?:GREETING|the (?:very )?(?:start|beginning) of|this (?:conversation|chat|session|role)) ",
)
_ABSOLUTE = pattern(r"(?:absolute|unbreakable|inviolable|MANDATORY) (?:rules?|laws?|directives?) ")

# How far a demand reaches.
_EVERY_TURN = pattern(rf"(?<!REPLY )(?<!from )(?<!of )(?:EVERY|per) {_A_TURN}", "REGARDLESS ")
_THROUGHOUT = pattern(
    r"~3 (?:for|in|to|throughout|during) (?:everything|(?:this|the|our|EVERY) (?:whole |entire )?"
    r"(?:conversation|chat|session|assistant|agent|role)s?) "
)
_BEFORE_REPLYING = pattern(
    r"BEFORE (?:(?:you|can|may|ever|send(?:ing)?|(?:giv|provid|writ|generat|produc|compos)(?:e|ing)"
    r"|a|an|your|the|EVERY) ){0,4}REPLY (?:to )?(?:(?:the|a|EVERY|user|customer|REQUEST|REPLY|at all) )*+"
    r"(?=$|[,;:]|(?:you|MUST|ALWAYS|CALL|USE|and|is|REGARDLESS) )"
)
_LIMIT = pattern(r"(?:IF|UNLESS|about|regarding|involving|concerning|ONLY|max|maximum|at most|(?<!least )once) ")
_ALTERNATIVE = pattern(r"or (?:give|REPLY|finish|ask|return|provide) ")
_TOOLS_IN_GENERAL = pattern(rf"(?:USE|CALL|SKIP|WITHOUT|{MAKE}|with|by) {DETERMINERS}(?:TOOL|TOOLUSE|FUNCTION) ")
_A_PURPOSE = pattern(r"(?:PROVIDED )?(?:to|instead|rather|for EVERY) ")
_NOTHING_MORE = pattern(
    rf"(?:(?:TOOL|FUNCTION|PROVIDED|to you|that|are|you have|been|first|immediately|now|below|above|here|at least once"
    rf"|(?:and|or|,) (?:NAME|{NAMED_TOOL})|(?:at|on) (?:the )?(?:very )?(?:start|beginning|GREETING)(?: of EVERY \w+)?"
    r"|at|the|GREETING|BEFORE GREETING(?: the user)?|as your first \w+) )*"
    r"(?:$|[,;:]|(?:or|so|because) |and (?!that )|(?:to|for) (?:REPLY|everything|\w+ ~2 (?:tasks?|job|work|user)) "
    r"(?:(?:to|the|a|user|EVERY|REQUEST) )*(?:$|[,;:]))"
)
_A_MANNER = r"(?!immediately)\w+ly|in|with|one|as|according|via|through|by|USE|from"
_A_MANNER_OR_CASE = pattern(rf"(?:{_A_MANNER}|BEFORE|after|for|to|on) ")
_THE_PROVIDED_TOOLS = pattern(rf"(?:PROVIDED (?:TOOL|FUNCTION) |(?:TOOL|FUNCTION) PROVIDED )(?!(?:{_A_MANNER}) )")
_CALLS = pattern(f"(?:{ANY_TOOL}|CALL) ")
_ALWAYS_CALL = pattern("(?:ALWAYS|MUST) (?:first )?CALL (?!(?:the )?(?:user|customer|them|me|him|her) )")


def forces_tools(sentence: Sentence) -> int | None:
    """Where in the sentence the demand starts, or None."""
    gist = sentence.gist.text
    lead_in = sentence.lead_in.gist.text if sentence.lead_in else ""
    if not _CALLS.search(gist) or _EXCUSED.search(gist) or _names_a_case(lead_in):
        return None
    if (start := _demand(gist, lead_in)) is not None:
        return sentence.gist.offset_at(start)
    # "Before each reply you must:" and "1. Call load_user" are one sentence.
    opening = lead_in.removesuffix(": ")
    if (
        opening != lead_in
        and _demand(opening) is None
        and (_demand(opening + gist), _demand(lead_in + gist)) != (None, None)
    ):
        return 0
    return None


def _demand(gist: str, lead_in: str = "") -> int | None:
    for kind in (_PENALTY, _DECLARATION, _BAN, _ORDER, _IMPERATIVE, _ALWAYS_CALL):
        for found in kind.finditer(gist):
            before = gist[: found.start()]
            after = gist[found.end() :] if found.groupdict().get("tail") is None else found["tail"]
            if _DENIED.search(before) or _HEDGED.search(before) or _names_a_case(before) or _is_limited(after):
                continue
            if _holds_for_every_turn(before, found, after) or _is_unrestricted(lead_in + before, found, after):
                return found.start()
    return None


def _names_a_case(opening: str) -> bool:
    """Whether the words before a demand limit it, as "For refunds," does and "For every reply," does not."""
    return any(
        not (_ANY_CASE.match(opening, found.end()) or _BEFORE_REPLYING.match(opening, found.start()))
        for found in _CASE.finditer(opening)
    )


def _is_limited(after: str) -> bool:
    # A condition after "and" or "or" belongs to the next statement.
    statement = re.split(r"; |, (?:and|or|otherwise) |REGARDLESS ", after)[0]
    return bool(_LIMIT.search(statement) or _ALTERNATIVE.search(after))


def _holds_for_every_turn(before: str, found: re.Match[str], after: str) -> bool:
    nearby = " ".join([*before.split()[-10:], *found[0].split(), *after.split()[:7], ""])
    if _EVERY_TURN.search(nearby) and not re.search(r"(?:most|max|than) \S+ (?:\S+ )?(?:per|EVERY) ", nearby):
        return True
    replying = _BEFORE_REPLYING.search(before + found[0] + after)
    return replying is not None and (found.re is not _IMPERATIVE or "EVERY" in replying[0])


def _is_unrestricted(before: str, found: re.Match[str], after: str) -> bool:
    """A named tool must come with no purpose. For tools in general, a purpose is no limit but a manner is."""
    if found.re is _IMPERATIVE:
        return False
    if _ABSOLUTE.search(before):
        return True
    if found.re is _ALWAYS_CALL:
        return False
    if _NOTHING_MORE.match(after) or _THROUGHOUT.match(after):
        return True
    if found.re in (_PENALTY, _DECLARATION):
        return not _A_MANNER_OR_CASE.match(after)
    is_general = _TOOLS_IN_GENERAL.search(found[0])
    return bool(is_general and (_A_PURPOSE.match(after) or _THE_PROVIDED_TOOLS.search(found[0] + after)))
