"""The concepts that the rules are written in, each with the English that expresses it. The first match wins."""

_BINDING = (
    "mandatory|required|compulsory|obligatory|essential|imperative|mandated|enforced|non negotiable|not negotiable"
    "|not optional|never optional|non optional|unavoidable|indispensable"
)
_USING = "use|using|usage|calls?|calling|invocations?|executions?|utili[sz]ation"
_TALK = "conversation|chat|session"
_TURN = "responses?|reply|replies|answers?|messages?|turns?|outputs?|utterances?|interactions?|exchanges?"

CONCEPTS = {
    # Words that leave no way out.
    "REGARDLESS": (
        r"regardless|irrespective|no matter|whether or not|even (?:if|when|for|on|in|though|where|during|before)"
        r"|without (?:any )?(?:exceptions?|fail)|(?:with )?(?:no|zero) exceptions?|at all times|unconditionally"
        r"|(?:in|under) (?:all|every) (?:cases?|circumstances?|situations?)|100 % of the time|all the time"
        r"|(?:whenever|(?:every|each) (?:single )?time) (?:you (?:respond|reply|answer|speak)"
        r"|(?:the|a) user (?:speaks|writes|replies|responds|says (?:anything|something)|sends (?:you )?a message))"
        r"|(?:every|each) (?:single )?time(?= $| ,)|whatever (?:the|happens)"
    ),
    "FORBIDDEN": (
        r"(?:not|never) (?:be )?(?:allowed|permitted|acceptable|tolerated|an option|ok|okay|valid|accepted)"
        r"|forbidden|prohibited|disallowed|banned|unacceptable|impermissible|barred"
    ),
    "MUST": (
        rf"it is (?:\w+ly )?(?:{_BINDING}|critical|crucial|vital|necessary) (?:that you|for you to|to)"
        r"|must|shall|(?:have|has|need|needs|got|are) to|no (?:choice|option) but to"
        r"|(?:required|obliged|obligated|expected|compelled|bound|forced|mandated) to"
        r"|(?:make sure|be sure|make certain|ensure) (?:to|that you|you)|(?:duty|obligation) (?:is )?to"
        r"|(?:require|requires|insist that) you(?: to)?"
    ),
    "MANDATORY": rf"{_BINDING}|forced|a must|(?:an? )?(?:\w+ )?(?:requirement|prerequisite|obligation)",
    "ALWAYS": r"always|invariably|constantly|unfailingly",
    "NOT": (
        r"(?:under|in) no (?:circumstances?|case|event)|at no (?:point|time)|on no account"
        r"|not|never|no|nor|neither|nothing|nobody|none|zero"
    ),
    "WITHOUT": r"without|lacking|lacks?|missing|with no",
    "SKIP": (
        r"skip(?:s|ped|ping)?|omit(?:s|ted|ting)?|omission|bypass(?:es|ed|ing)?|forg(?:o|oing|et|ets|etting)|forego"
        r"|neglect(?:s|ed|ing)?|(?:leave|leaving|left) out|miss(?:ed)?|fail(?:s|ure|ing)? to|refus(?:e|ing|al) to"
        r"|avoid(?:ing)?|refrain from|opt out of|dispense with|go without"
    ),
    "PENALTY": (
        r"(?:critical|fatal|serious|severe|grave|catastrophic|hard|major|system|automatic|total) (?:\w+ )?"
        r"(?:error|failure|mistake|fault|bug|offen[cs]e)s?|violat(?:ions?|es?)|breach|penali[sz]ed|penalty|punished"
        r"|(?:is|are|be|as|considered|constitutes?) (?:an? )?(?:error|failure|mistake|wrong|invalid|incorrect|fatal)"
        r"|rejected|discarded|terminated|(?:have|has|will) fail(?:ed)?|(?:means|in|equals) (?:\w+ )?failure"
    ),
    # Tools, and using them.
    "TOOLUSE": (
        rf"(?:tool|function) (?:{_USING})"
        rf"|(?:{_USING}) of (?:the |a |your )?(?:provided |available )?(?:tools?|functions)"
    ),
    "TOOL": r"tools?|toolset|toolkit|toolbox|tooling",
    "FUNCTION": r"functions?|apis?|plugins?|utilities|integrations",
    "PROVIDED": (
        r"(?:(?:that|which) )?(?:you (?:are|were|have been) (?:given|provided|offered)(?: with)?|you have access to)"
        r"|provided|available|supplied|given|attached|listed|registered|offered|at your disposal"
    ),
    "CALL": r"call(?:s|ed|ing)?|invok(?:e|es|ed|ing)|trigger(?:s|ed|ing)?",
    "USE": (
        r"mak(?:e|ing) use of|us(?:e|es|ed|ing)|utili[sz](?:e|ed|ing)|employ(?:ed|ing)?|leverag(?:e|ed|ing)"
        r"|run(?:ning)?|execut(?:e|ed|ing)|consult(?:ed|ing)?|rely(?:ing)? (?:up)?on|go(?:ing)? through"
        r"|reach for|resort to|fire"
    ),
    # The conversation.
    "GREETING": (
        rf"(?:first|opening|initial|welcome|introductory) (?:\w+ )?(?:{_TURN}|line|greeting|welcome|contact)"
        r"|greet(?:s|ing|ings)?|hello|hi|small talk|introduc(?:e|ing) yourself|opener|turn (?:one|1)"
        rf"|(?:(?:open|start)(?:ing)?|begin(?:ning)?|initiat(?:e|ing)) (?:of )?(?:the|a) (?:{_TALK})"
        rf"|(?:{_TALK}) (?:starts?|begins|opens)|speak first|welcom(?:e|ing) (?:the|them)"
        r"|(?:until|before) the user (?:has )?(?:spoken|speaks|said|says|replied|replies|writes|written)"
    ),
    "EVERY": r"each and every|(?:every|each)(?: single| one)?|any|all",
    "REPLY": (
        rf"{_TURN}|respond(?:s|ing)?|replying|answering|speak(?:ing)?"
        r"|(?:say|saying|write|writing|do|doing) (?:anything|a word)(?: else)?|anything else"
    ),
    "REQUEST": r"questions?|query|queries|requests?|inputs?|prompts?",
    "BEFORE": r"before|prior to|ahead of",
    "UNTIL": r"until|till|til",
    "IF": (
        r"if|when|whenever|where|wherever|in case|(?:every|each|any) time"
        r"|as (?:needed|necessary|appropriate|required)"
    ),
    "UNLESS": r"unless",
    "ONLY": r"only|solely|exclusively",
    # Keeping state.
    "SAVE": (r"sav(?:e|ed|ing)|persist(?:ed|ing)?|stor(?:e|ed|ing)|record(?:ed|ing)?|checkpoint(?:ing)?|memori[sz]e"),
}

# Parts of an identifier, such as `load_profile` or `webSearch`, that show what kind of tool it names.
READING_VERBS = frozenset(
    {"check", "fetch", "find", "get", "list", "load", "lookup", "query", "read", "recall", "retrieve", "search"}
)
SAVING_VERBS = frozenset({"checkpoint", "memorize", "persist", "record", "remember", "save", "store"})
WRITING_VERBS = frozenset({"add", "commit", "create", "send", "set", "update", "upsert", "write"})
STATE_NOUNS = frozenset({"context", "memories", "memory", "preference", "preferences", "profile", "progress", "state"})
