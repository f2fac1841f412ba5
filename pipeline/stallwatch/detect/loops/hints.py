"""The few words that detection knows. They shift how much a step weighs, and no loop needs them to be found.

All patterns expect lower-case text.
"""

import re
from functools import lru_cache

from stallwatch.detect.loops.text import NUMBER


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{words})\b")


FAILURE = _any_word(
    r"\w*error|\w*exception|traceback|fatal|fail(?:ed|ure|s)?|invalid|denied|refused|rejected|forbidden"
    r"|unauthori[sz]ed|cannot|can't|could not|couldn't|unable|not allowed|(?:ok|success)\W{1,4}false"
)
NO_FAILURE = re.compile(r"\b(?:0|no|without) (?:error|fail)\w*|(?:error|fail)\w*\W{1,4}(?:0\b|null|none|false|\[\])")
EXIT_CODE = re.compile(r"(?:exit(?:ed with)?|return)[ _]?(?:code|status)\W{1,3}(\d+)")
NOT_FOUND = re.compile(
    r"\b(?:no|0) (?:\w+ )?(?:match|result|hit|row|record|item|file|such|more)|(?:not|n't) (?:found|find|exist)|\[\]"
)
SUCCESS = _any_word(r"ok|success\w*|done|applied|updated|created|saved|written|sent|added|deleted|edited|passed")
PICTURE = re.compile(r"""image[/_"'>]|base64|screenshot|\.png|\.jpe?g""")
# A move that is relative to the last one, and so is another move each time.
_MOVE = re.compile(r"(?:\b|arrow|page_?)(?:up|down|left|right|tab|next|backspace)\b|scroll|swipe")
PRINTS = re.compile(r"\w*=(?:echo|printf?|console\.log)\b[^|>$`;&\r]*|(?:command|cmd|code)?=(?:true|:|pass)")

SLEEP = re.compile(r"\b(?:sleep|wait)\b\W{1,4}(?:-\w+ )?[1-9]")
DURATION_NAME = re.compile(r"(?:\w*(?:sec|ms|minute|duration|delay)\w*)=[\d.]+")
# Nothing but its words tells a quick look at a job that still runs from one at a job that has failed. So these two
# hints are given for the most used languages. The first also holds in a failure, and in what the agent says.
WAIT = re.compile(
    r"\b(?:waiting(?!\W{1,3}\d+[,}])|(?:please|i'll|will|let me|let's|to) wait|not ready"
    r"|back(?:ing)? off|polling|(?:try again|retry)[ _-](?:later|after|in)|rate[ _-]?limit|too many requests"
    r"|esper[ae]|aguard[ae]|attente|attend(?:s|ez|ere)\b|patiente|warte|wacht|czeka|bekl[ei]|tunggu|chờ|ожида|подожд)"
    r"|稍[候后後等]|等待|待[ち機っ]|대기|기다|รอสัก|انتظ|प्रतीक्षा"
)
BUSY = re.compile(
    r"\b(?:running|pending|queued|in[ _-]?progress|processing|starting|building|provisioning|no (?:new|further) "
    r"|(?:status|code|http)\W{1,4}202\b"
    r"|en curso|proces+ando|em andamento|en cours|in corso|in bearbeitung|läuft|bezig|w toku|işleniyor|sedang|đang"
    r"|выполня|обраба)|[处處処]理中|[进進运運实実执執]行中|正在|排[队隊]|[처진][리행] ?중|กำลัง|جار[ٍي]|قيد"  # noqa: RUF001
)
_GOES_ON = re.compile(r"\b(?:still \w+ing|not yet)")
FINISHED = _any_word(r"passed|failed|succeeded|cancell?ed")

_GAP = r"off by|short by|differ(?:ence|s by)?|remainder|residual|mismatch|discrepancy|gap|variance|imbalance"
_GAP_AND_NUMBER = re.compile(
    rf"(?<![a-z])(?:{_GAP})(?: is| of)?[^\w\n/§]{{1,5}}({NUMBER.pattern})"
    rf"|({NUMBER.pattern})[^\d\n/§]{{1,16}}(?:{_GAP})\b"
)
_MAY_HAVE_GAP = re.compile(_GAP)
# What follows a number that has an end: a percentage, or the 3 of "3 of 9".
OUT_OF = re.compile(r" ?(?:%|[a-z]{0,5} ?(?:/|of) ?\d)")
# Any short word can stand for "of", where the second number is the larger.
SHARE = re.compile(r"(?<![\d.])(\d{1,6}) [^\W\d]{2,3} (\d{1,6})(?![\d.:])")
OPEN_ENDED = _any_word(r"until|till")
ANNOUNCES = _any_word(r"i'll|i will|let me(?! know)|going to|next step")
QUESTION = re.compile("[?\uff1f\u061f]")
_ADDRESSES_THE_USER = _any_word(r"you|your|if|when|once|wait\w*")
_LONGEST_ANNOUNCEMENT = 160

_NUMBER_WORDS = {"five": 5, "six": 6, "eight": 8, "ten": 10, "twelve": 12, "fifteen": 15, "twenty": 20, "thirty": 30}
_NUMBER_WORDS |= {"four": 4, "seven": 7, "nine": 9, "dozen": 12, "forty": 40, "fifty": 50, "sixty": 60, "hundred": 100}
_COUNT = rf"(?<![\d.])(\d{{1,3}}(?!\d)|\b(?:{'|'.join(_NUMBER_WORDS)}))"
_ANY_COUNT = re.compile(_COUNT)
_TIMES = re.compile(
    rf"{_COUNT}(?: ?[次回遍번]|x\b| (?:\w+ ){{0,2}}"
    r"(?:times|runs|trials|samples|rounds|requests|veces|vezes|fois|mal|раз)\b)"
)
_THINGS = re.compile(rf"{_COUNT} (?:[a-z]+ )?[a-z]{{3,}}s\b")
_COUNTING_OFF = re.compile(r"(?<!\d)(\d{1,3}) ?(?:of|/) ?(\d{1,3})(?!\d)")


@lru_cache(maxsize=256)
def is_pending(text: str, failed: bool) -> bool:
    is_busy = not failed and BUSY.search(text) and not FINISHED.search(text)
    return bool(is_busy or WAIT.search(text) or _GOES_ON.search(text))


def means_to_wait(message: str) -> bool:
    """A stuck agent, too, says that something is "still showing", so that alone is not enough."""
    return bool(WAIT.search(message) or (_GOES_ON.search(message) and BUSY.search(message)))


def leads_to_a_call(message: str) -> bool:
    """Whether a short message, in any case, only says what the agent is about to do."""
    if len(message) > _LONGEST_ANNOUNCEMENT or not ANNOUNCES.search(message := message.lower()):
        return False
    return not (QUESTION.search(message) or _ADDRESSES_THE_USER.search(message))


def is_move(gist: str, result: str) -> bool:
    return bool(_MOVE.search(f"{gist.lower()} {result}")) and not PICTURE.search(result)


@lru_cache(maxsize=1024)
def gap_in(text: str) -> float | None:
    """How far a result says that it is from its target: the 0.03 of "off by 0.03"."""
    found = _MAY_HAVE_GAP.search(text) and _GAP_AND_NUMBER.search(text)
    return float((found[1] or found[2]).replace(",", "")) if found else None


@lru_cache(maxsize=256)
def times_asked(request: str) -> int:
    """The 20 of "run it 20 times", or 0."""
    return _largest(_TIMES.findall(request))


def things_asked(request: str) -> int:
    """The 10 of "make 10 keys", or 0."""
    return _largest(_THINGS.findall(request))


def largest_count(request: str) -> int:
    """The 60 of "one notice for each of lockers 1 to 60", or 0."""
    return _largest(_ANY_COUNT.findall(request))


@lru_cache(maxsize=1024)
def count_off(text: str) -> int:
    """The 3 of "run 3 of 20", or 0."""
    found = _COUNTING_OFF.search(text)
    return int(found[1]) if found and int(found[1]) <= int(found[2]) else 0


def _largest(counts: list[str]) -> int:
    return max((_NUMBER_WORDS.get(count) or int(count) for count in counts), default=0)
