"""A hand-written agent loop under the guard. The model is scripted, so this runs with no key and no network."""

from stallwatch import Budget, Done, Guard, WithinTolerance

ledger = {"difference": 12.5}


def recalculate() -> str:
    return "The totals are unchanged."


def reverse_duplicate_fee() -> str:
    ledger["difference"] = 0.0
    return "Reversed a fee that was booked twice."


def model(history: list[str]) -> str:
    """Picks a tool. It keeps recalculating until it reads a warning."""
    return "reverse_duplicate_fee" if "[stallwatch]" in history[-1] else "recalculate"


tools = {"recalculate": recalculate, "reverse_duplicate_fee": reverse_duplicate_fee}
done = Done(WithinTolerance("difference", target=0, tolerance=0.01))
history = [f"Reconcile the ledgers. {done.prompt()}"]

with Guard("reconcile", budget=Budget(turns=40, cost_usd=2.0), done=done, verifier=lambda: ledger) as guard:
    while True:
        name = model(history)
        verdicts = [guard.turn(cost_usd=0.01), guard.before_call(name, {})]
        result = None
        if verdicts[-1].action == "continue":
            result = tools[name]()
            verdicts.append(guard.tool_call(name, {}, result))
        for verdict in verdicts:
            result = verdict.embed(result)
        history.append(result)
        print(f"{name}: {result}")
        if verdicts[-1].halts:
            break

print(f"Outcome: {guard.outcome}")
