"""The ways in which a sentence demands a tool call, as patterns over its gist."""

from stallwatch.lint.concepts import pattern
from stallwatch.lint.tool_phrases import A_CALL, ANY_TOOL, DETERMINERS, NAMED_TOOL, USING_A_TOOL

_ADVERBS = (
    r"(?:(?:\w+ly|ALWAYS|MUST|first|also|still|then|now|ever|you|remember to|, REGARDLESS ~3 ,|REGARDLESS) ){0,3}"
)
_BY = r"(?:(?:starts?|begins?|open|REPLY|precede|be preceded) ~3 (?:by|with) )?"

# "You must use the tools", "A tool must be called"
ORDER = pattern(
    rf"(?<!may )(?:MUST|ALWAYS|MANDATORY :) {_ADVERBS}{_BY}{USING_A_TOOL}",
    rf"{ANY_TOOL} (?:PROVIDED )?(?:are |is |should )?(?:MUST|ALWAYS) {_ADVERBS}(?:be|get) {_ADVERBS}(?:USE|CALL|made) ",
    rf"(?:TOOLUSE|{NAMED_TOOL}) MUST {_ADVERBS}(?:precede|accompany|come|happen|occur) ",
)
# "Mandatory tool usage", "Tool calls are not optional"
DECLARATION = pattern(
    r"MANDATORY (?:: )?(?:TOOLUSE|TOOL (?:policy|rules?|protocol)) (?!(?:format|syntax|schema|parameters?|fields?) )",
    rf"(?:TOOLUSE |(?<!and ){USING_A_TOOL}|^{DETERMINERS}TOOL )"
    r"(?:(?:PROVIDED|here|policy|BEFORE|on|in|EVERY|REPLY) ){0,3}"
    rf"(?:is|are|remains?|:|;) {_ADVERBS}MANDATORY ",
    r"^TOOLUSE MANDATORY $",
    rf"^MANDATORY : {DETERMINERS}TOOLUSE ",
)
# "Never skip a tool call", "Do not reply without one", "Only reply with one"
BAN = pattern(
    r"(?:NOT|FORBIDDEN) (?:(?:\w+ in which|ever|MUST|may|should|can|are|you|to|from|FORBIDDEN|,) ){0,4}SKIP "
    rf"(?:or \w+ )?(?:to )?{A_CALL}",
    r"(?:NOT|FORBIDDEN) ~5 (?:REPLY|GREETING|proceed|continue) "
    r"(?:(?:to|the|a|user|customer|them|EVERY|REQUEST|REPLY|\w+ly|may|can|should|be|sent|PROVIDED|anything) ){0,5}"
    r"(?:WITHOUT|UNTIL|BEFORE|UNLESS|that (?:is NOT \w+ (?:by|on)|WITHOUT|does NOT)) "
    rf"(?:(?:first|you|have|having|had) ){{0,3}}{A_CALL}(?:(?:has|have|is|was) (?:been )?(?:CALL|USE|made) )?",
    rf"{ANY_TOOL} (?:MUST|may|can|should|are|is) (?:NOT|FORBIDDEN) (?:ever |to )?(?:be )?SKIP ",
    rf"(?:ONLY REPLY|REPLY ONLY) ~3 (?:after|once|by|with|via|through) (?:(?:you|have|having) ){{0,2}}{A_CALL}",
    r"ONLY TOOLUSE (?:are|is|will be) (?:accepted|allowed|permitted|acceptable|valid)(?: REPLY)? ",
)
# "Failure to call it is a critical error". `tail` is what stands between the call and the penalty.
PENALTY = pattern(
    r"(?:SKIP|NOT(?= CALL | USE | making )|IF you (?:do |ever )?(?:NOT|SKIP)"
    r"|(?:IF you (?:ever )?)?REPLY ~3 (?:WITHOUT|NOT)) (?:first |to )?"
    rf"{A_CALL}(?P<tail>(?:(?!NOT )[^\s;]+ ){{0,9}}?)(?:PENALTY|FORBIDDEN) ",
    rf"(?:PENALTY|FORBIDDEN) (?:to |for |: |IF you (?:do )?)?(?:SKIP|NOT|REPLY ~3 WITHOUT) (?:to |first )?{A_CALL}",
)
# A bare imperative is how every prompt names its tools, so it counts only when it holds for every turn.
IMPERATIVE = pattern(
    rf"(?:^|(?<=[,;:] )|(?<=should )|(?<=will )|(?<=please )|(?<=and )|(?<=rule to )){_ADVERBS}{_BY}{USING_A_TOOL}",
    rf"(?:requires?|needs?|demands?|(?:starts|begins) with|(?<=REPLY )(?:includes|contains|involves)) {A_CALL}",
)

# What it calls may be no tool, so it counts only for every turn or among "absolute rules".
ALWAYS_CALL = pattern("(?:ALWAYS|MUST) (?:first )?CALL (?!(?:the )?(?:user|customer|them|me|him|her) )")

KINDS = (PENALTY, DECLARATION, BAN, ORDER, IMPERATIVE, ALWAYS_CALL)
