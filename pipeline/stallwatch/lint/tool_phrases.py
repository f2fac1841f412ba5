"""Pieces of gist patterns for the ways to say "use a tool"."""

NAMED_TOOL = "(?:TOOLNAME|SAVETOOL)"
ANY_TOOL = f"(?:TOOL|TOOLUSE|FUNCTION|NAME|{NAMED_TOOL})"
MAKE = "(?:make|makes|making|made|issue|issuing|emit|perform|includes?|including|contains?|involve|produce|have|be)"
# Words that leave a noun as general as it was.
DETERMINERS = (
    "(?:(?:a|an|the|your|our|these|those|its|one|of|or|more|at|least|some|single|EVERY|PROVIDED|following"
    "|appropriate|relevant) ){0,6}"
)

_NO_ADJECTIVE = "to|for|in|of|with|from|as|that|and|right|best|IF|BEFORE|ONLY|NOT|USE|CALL"
_DESCRIBED = rf"{DETERMINERS}(?:(?!(?:{_NO_ADJECTIVE}) )\w+ ){{0,2}}"
# In "the tool output" or "the tool call format", the tool is not what is used.
_IS_THE_OBJECT = (
    "(?!(?:REPLY|results?|names?|schemas?|formats?|syntax|descriptions?|definitions?|parameters?|arguments?|ids?"
    "|errors?|failures?|rules?|guidelines|instructions|blocks?|tags?|documentation|signatures?|fields?|limits?) )"
)
_WAYS = (
    rf"(?:USE|CALL) {_DESCRIBED}(?:TOOL|TOOLUSE) ",
    # "Use" is too loose for functions and identifiers: prompts about code say "always use pure functions".
    rf"CALL {_DESCRIBED}FUNCTION ",
    rf"USE {DETERMINERS}(?:PROVIDED FUNCTION |FUNCTION (?=PROVIDED |you ))",
    rf"CALL (?:to )?{DETERMINERS}NAME ",
    rf"(?:USE|CALL) {DETERMINERS}{NAMED_TOOL} ",
    rf"(?:{MAKE}|do) {DETERMINERS}(?:\w+ )?TOOLUSE ",
    rf"{MAKE} {DETERMINERS}CALL to ~3 {ANY_TOOL} ",
    rf"(?:involve|come from|be based on) {DETERMINERS}(?:TOOL|TOOLUSE) ",
    r"(?:REPLY|starts?|begins?|open|ends?|precede|be (?:preceded|accompanied|backed)) ~3 (?:with|by|via|through) "
    rf"{DETERMINERS}(?:TOOLUSE|TOOL|CALL to ~2 {ANY_TOOL}) ",
    r"CALL (?=$|: )",
    r"CALL (?!back )(?:\w+ )?(?=is |PENALTY )",
)
USING_A_TOOL = f"(?:{'|'.join(_WAYS)}){_IS_THE_OBJECT}"
A_CALL = rf"(?:{USING_A_TOOL}|{DETERMINERS}(?:\w+ )?(?:TOOLUSE|TOOL|{NAMED_TOOL}) {_IS_THE_OBJECT})"
