"""Recognises a goal that may never be reached, and the tolerance or attempt limit that bounds it."""

from stallwatch.lint.concepts import pattern
from stallwatch.lint.sentences import Sentence

_REACHED = (
    r"(?:match(?:es|ed)?|agree(?:s|ment)?|tally|equals?|identical|same|balances?|balanced|reconciles?|reconciled|aligns?|aligned"
    r"|(?:lines?|adds?|ties?) (?:up|out)|converge\w*|consistent|in sync|perfect(?:ly)?|flawless|exact(?:ly)?"
    r"|correct(?:ly)?|(?<!the )right|pass(?:es|ing)?|green|succeeds?|success(?:ful)?|works?|compiles?|fixed|resolved"
    r"|solved|satisfied|optimal|clean|gone|disappears?|vanish(?:es)?|eliminated|100 %"
    r"|(?:is|are|reaches|hits) (?:NOT|0)(?= $| [,;])"
    r"|NOT ~2 (?:errors?|differences?|discrepanc\w+|mismatch\w*|failures?|issues?|warnings?|bugs?|remains?|left))"
)
_AGAIN = (
    r"(?:keep \w+ing|continue|repeat\w*|retry\w*|iterat\w+|loop\w*|try|trying|again|re \w+|rerun|redo"
    r"|adjust\w*|tweak\w*|refin\w+|revis\w+|rewrit\w+|regenerat\w+|carry on|NOT (?:stop|rest|quit|give up|finish))"
)
_TRYING = (
    r"(?:(?:keep|continue) (?:on |to )?(?!ask|going|talk|chat|work|wait)(?:\w+ing|CALL|USE)"
    r"|retry|poll|iterate|refine|polish|rework|tweak|try again|over and over|again and again)"
)
# A loop that waits for the user's word ends each round with the user.
_UNTIL = r"UNTIL (?!(?:the )?(?:user|customer) (?!is satisfied|REQUEST)\w+ )"
_OPEN_ENDED = pattern(
    rf"{_UNTIL}~8 {_REACHED} ",
    rf"{_TRYING} ~8 {_UNTIL}",
    r"(?:repeat|loop|keep going) UNTIL (?:it is |you are )?(?:done|finished|complete) ",
    rf"{_AGAIN} ~6 (?:indefinitely|forever|endlessly) ",
    rf"{_AGAIN} ~6 (?:as|however) (?:many|long|often) ~2 (?:it takes|IF|necessary|needed) ",
    r"(?:as|however) many (?:times|attempts|tries|iterations) (?:as )?(?:it takes|IF) ",
    rf"{_AGAIN} ~6 (?:as long as|while) ~5 (?:differs?|fails?|failing|NOT match|mismatch|remains?) ",
    r"^(?:as long as|while) ~5 (?:differs?|fails?|NOT (?:match|agree|balance)) , (?:\w+ ){0,2}"
    rf"(?:{_AGAIN}|another) ",
    r"NOT (?:ever )?(?:give up|stop|quit) (?:[,;] |and )?(?:just )?(?:keep )?(?:trying|retrying) $",
    rf"(?:ONLY stop|stop ONLY) (?:IF|once|after) ~8 {_REACHED} ",
)
# "Do not merge until the tests pass" and "it is locked until it is fixed" ask for no further attempt.
_HOLDS_BACK = pattern(
    r"(?:NOT|FORBIDDEN|SKIP|wait\w*|hold|pause\w*|block\w*|defer|postpone|delay|remains?|stays?) [^,;:]*$",
    r"(?:is|are) (?:locked|frozen|disabled|closed|pending|valid|open|unavailable|held|hidden) $",
)
_PERSISTS = pattern(
    r"NOT ~2 (?:stop|rest|quit|give up|finish|done|finished|end) [^,;:]*$", r"(?:keep|continue) \w+ing [^,;:]*$"
)

_NUMBER = r"(?:\$?\d+(?:\.\d+)?|one|two|three|four|five|six|seven|eight|nine|ten|twelve|fifteen|twenty|fifty|n|NAME)"
_ATTEMPTS = "(?:attempts?|tries|retries|retry|iterations?|rounds?|passes|cycles|loops|revisions|adjustments|failures)"
_AT_MOST = "(?:most|up to|max|maximum|than|after|within|exceed|limit|limited|cap|budget|have|get|or|for|ONLY)"
_AMOUNT = rf"(?:{_NUMBER} (?:%|percent|cents?|dollars?|decimal)|\$[\d.]+|\d*\.\d+|a (?:cent|penny))"
_BOUND = pattern(
    rf"{_NUMBER} (?:\w+ )?{_ATTEMPTS} ",
    rf"{_AT_MOST} ~3 {_NUMBER} ~2 (?:times|steps|USE|searches|CALL|TOOLUSE|minutes|{_ATTEMPTS}) ",
    rf"(?:after|most|max|maximum of|up to) {_NUMBER} REPLY ",
    rf"{_NUMBER} times (?:at most|max|maximum) |(?:most|than|up to) twice ",
    r"(?:third|fourth|fifth|tenth) (?:\w+ )?(?:attempt|try|failure|round) ",
    rf"(?<!NOT )(?:max|maximum) (?:number of |of )?{_ATTEMPTS} ",
    r"(?<!NOT )(?:(?:attempt|retry|iteration) (?:limit|budget|cap)|tolerance|epsilon|margin of error|close enough) ",
    r"(?:UNTIL|or|with|after) ~8 (?:timeout|time limit|deadline) (?:of |is |: )?\d",
    rf"(?:±|\+/?-|plus or minus) |(?:to|within) {_NUMBER} decimal |UNTIL ~8 within ",
    rf"(?:within|less than|under|below|at most|up to|more than) {_AMOUNT} ",
)


def sets_open_goal(sentence: Sentence) -> int | None:
    """Where in the sentence the goal starts, or None."""
    gist = sentence.gist.text
    for found in _OPEN_ENDED.finditer(gist):
        before = gist[: found.start()]
        if _PERSISTS.search(before) or not _HOLDS_BACK.search(before):
            return sentence.gist.offset_at(found.start())
    return None


def bounds_attempts(sentences: list[Sentence]) -> bool:
    return any(_BOUND.search(sentence.gist.text) for sentence in sentences)
