"""Plain functions as guarded tools, called by an agent that never changes its mind."""

from stallwatch import AgentPausedError, Guard, guarded


@guarded
def adjust(row: int) -> str:
    return "The totals are unchanged."


try:
    with Guard("reconcile") as guard:
        while True:
            print(adjust(row=7))
except AgentPausedError as pause:
    print(pause)

print(f"Outcome: {guard.outcome}")
