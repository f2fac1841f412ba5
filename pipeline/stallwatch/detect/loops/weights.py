"""How much each kind of step weighs. `docs/detection.md` has the same table for users."""

# The total that pages at the default of 4 repeats: the first sighting weighs nothing.
DEFAULT_LIMIT = 3.0

REPEAT = 1.0
# A lap of a cycle weighs this much whatever its period, so the third lap pages.
LAP = 1.5
LEAST_FOR_REPEAT = 0.2
LEAST_FOR_FAILED_REPEAT = 0.7
# The agent changed something and the same check failed in the same way.
FAILURE_AFTER_CHANGE = 0.65
NEAR_DUPLICATE = 1.0
NEAR_DUPLICATE_APART = 0.6
SAME_ERROR = 0.7
SIMILAR_ERROR = 0.4
SAME_ERROR_FOR_NEXT_ITEM = 0.12
NOTHING_NEW = 0.4
PAST_THE_END = 0.5
DOES_NOTHING = 0.45
IN_A_FLOOD_OF_CALLS = 0.5
BUSY_POLL = 0.1

# The share of the evidence that is left after a step.
AFTER_NEWS = 0.35
AFTER_NEW_MESSAGE = 0.5
AFTER_NEW_ERROR = 0.8
AFTER_CHANGE = 0.9
AFTER_EXCUSED_STEP = 0.75
