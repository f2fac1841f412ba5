"""The everyday English that tools, users and models use for failing, waiting and so on.

Wording only shifts how much a step weighs. Exact repeats and cycles are found without it, in any language.
"""

import re
from functools import lru_cache


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{words})\b")


# All patterns expect lower-case text.
FAILURE = _any_word(
    r"\w*error|\w*exception|traceback|fatal|fail(?:ed|ure|s)?|invalid|illegal|denied|refused|rejected|forbidden"
    r"|unauthori[sz]ed|unsupported|unrecogni[sz]ed|cannot|can't|could not|couldn't|unable|timed out|not allowed"
    r"|not valid|no effect|not permitted|too (?:large|long|big)"
    r"|(?:ok|success|passed|valid|healthy|matched|balanced)\W{1,4}false|(?:nothing|not) (?:happen|change)\w*"
)
EXIT_CODE = re.compile(r"(?:exit(?:ed with)?|return)[ _]?(?:code|status)\W{1,3}(\d+)")
NO_FAILURE = re.compile(
    r"\b(?:0|no|zero|without) (?:\w+ )?(?:error|fail|exception)\w*"
    r"|(?:error|fail)\w*[\"']?[:=] ?(?:0\b|null|none|false|\[\]|\"\")"
)
_NOT_THERE = (
    r"no (?:\w+ ){0,2}(?:match|result|hit|row|record|item|file|entr|data|such|more|found|reference|occurrence)\w*"
    r"|(?:not|\w+n't) (?:be )?(?:found|find|exist)|\w*notfound\w*|not_found"
    r"|0 (?:match|result|hit|row|record|item)\w*|404"
)
NOT_THERE = _any_word(_NOT_THERE)
NOTHING_FOUND = _any_word(
    rf"{_NOT_THERE}|no (?:text|content|lines|pages?|messages)|nothing|empty|eof"
    r"|end of \w+|(?:past|beyond) the end|out of range"
)
SUCCESS = _any_word(
    r"ok|okay|success\w*|succeeded|done|applied|updated|created|saved|written|wrote|sent|finished|completed?|added"
    r"|deleted|removed|moved|accepted|recorded|edited|modified|imported|processed|uploaded|noted|true"
    r"|posted|delivered|published|submitted|inserted|affected|(?:insert 0|update|delete) [1-9]\d*"
)
DELIVERED = _any_word(r"sent|posted|delivered|created|added|published|submitted|transferred")
PASSED = _any_word(r"passed|passing|healthy|valid|clean|up[ -]to[ -]date|(?:0|no) (?:errors|issues|problems)")
PENDING = _any_word(
    r"running|pending|queued|waiting|in[ _-]?progress|processing|starting|building|provisioning|creating|deploying"
    r"|initiali[sz]ing|not (?:finished|done|complete)|no (?:new|further) \w+|yet"
)
PENDING_STATUS = re.compile(rf"(?:status|state|phase)\W{{1,4}}{PENDING.pattern}")
FINISHED = _any_word(r"passed|failed|succeeded|nothing to")
TRY_LATER = _any_word(
    r"still \w+ing|not (?:yet|ready)|(?:try again|retry)[ _-](?:later|after|in|shortly)|rate[ _-]?limit\w*"
    r"|too many requests|throttl\w+|429|busy|overloaded|temporar\w+"
)
SAYS_WAITING = _any_word(r"waiting|(?:i'll|i will|let me|let's|to) wait|back(?:ing)?[ -]off|polling|sleeping")

_GAP_WORDS = (
    r"off by|differ(?:ence|s)?|diff|remainder|residual|mismatch\w*|discrepanc\w+|delta|gap|variance|imbalance"
    r"|unreconciled|unmatched|unbalanced|out of balance|shortfall|short by|over by|exceeds?|deviation|drift"
    r"|(?:not|n't) (?:match|balance)\w*|remain(?:s|ing)|outstanding"
)
NUMBER = re.compile(r"(?<![a-z0-9_.])\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d{1,2}\b)?")
_DIGIT = re.compile("[0-9]")
_GAP_THEN_NUMBER = re.compile(rf"(?<![a-z])(?:{_GAP_WORDS})(?![a-z])[^\d\n/§]{{0,24}}({NUMBER.pattern})")
_NUMBER_THEN_GAP = re.compile(rf"({NUMBER.pattern})[^\d\n/§]{{1,16}}(?:{_GAP_WORDS}|off|short|over|apart)\b")

PAGING = re.compile(r"page|offset|skip|start|from|line|cursor|chunk|range|\bsed\b|\btail\b")
SEARCH_OR_CURSOR = re.compile(r"(?:q|\w*query|search\w*|question|keywords?)=\S+ \S+ |\w*(?:cursor|page_?token|after)=")
SLEEP = re.compile(r"\b(?:sleep|wait)\b\W{1,4}(?:-\w+ )?[1-9]")
DURATION_NAME = re.compile(r"sec|ms\b|milli|minute|duration|delay|time")
DOES_NOTHING = re.compile(
    r"(?:(?:echo|printf|print|console\.log)\b[^|>$`;&\n]*|true|:|pass|exit 0|sleep 0"
    r"|(?i:select (?!.*\bfrom\b)[^(]*))"
)

OPEN_ENDED = _any_word(r"until|till")
ASKS_AGAIN = _any_word(r"again|re-?run|retry|repeat|once more|one more|re-?check|refresh|how about now|and now")
CARRIES_ON = re.compile(
    r"\W*(?:(?:please )?(?:continue|go on|carry on|keep going|proceed)\W*$"
    r"|[^.\n]{0,60}\b(?:context|conversation|history|session)\b[^.\n]{0,60}\b(?:summar|compact|condens|continued)"
    r"|(?:summary|compact\w+|condensed)\b)"
)
ANNOUNCES = _any_word(r"i'll|i will|let me|i'm going to|i am going to|about to|next step|i(?:'m| am) now")
OFFERS_MORE = _any_word(r"(?:anything|something|what) else|(?:what's|what is|the) next")

_NUMBER_WORDS = {"twice": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
_NUMBER_WORDS |= {"twelve": 12, "dozen": 12, "fifteen": 15, "twenty": 20, "thirty": 30, "forty": 40, "fifty": 50}
_NUMBER_WORDS |= {"hundred": 100}
_TIMES = re.compile(
    rf"\b(\d{{1,4}}|{'|'.join(_NUMBER_WORDS)})(?:x\b| (?:\w+ ){{0,2}}"
    r"(?:times|runs|trials|samples|repetitions|rounds|iterations|pings|requests|measurements|readings|copies)\b)"
)
_COUNTING_OFF = re.compile(r"\b(\d{1,4}) ?(?:of|/) ?(\d{1,4})\b")

# Words that carry no information of their own: grammar, filler and courtesy.
FILLER = frozenset(
    """a about actually again ahead all alright also am an and any anything are as at be been before but by can could
    did do does else first for from go going got had has have here how i if in into is it its just let like ll m may me
    my need next no not now of ok okay on or our please re right s shall should so sorry step sure t that the then there
    these they this to too understood up us ve very want was we well were what when which will with would yes you your
    apologies apologize appreciate appreciated best bye care cheers day enjoy glad goodbye great happy help indeed kind
    know likewise much pleasure take thank thanks together welcome wonderful working""".split()  # noqa: SIM905
)


@lru_cache(maxsize=256)
def times_asked(request: str) -> int:
    """How often a user asks for something to be done, as in "run it 20 times"; 0 if they do not."""
    return max((_NUMBER_WORDS.get(word) or int(word) for word in _TIMES.findall(request)), default=0)


def gap_in(text: str) -> float | None:
    """How far a result says that it is from its target: the 0.03 of "off by 0.03"."""
    found = _DIGIT.search(text) and (_GAP_THEN_NUMBER.search(text) or _NUMBER_THEN_GAP.search(text))
    return float(found[1].replace(",", "")) if found else None


def count_off(text: str) -> int | None:
    """The 3 of "run 3 of 20"."""
    found = _COUNTING_OFF.search(text)
    return int(found[1]) if found and int(found[1]) <= int(found[2]) else None
