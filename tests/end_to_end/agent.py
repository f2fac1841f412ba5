"""An agent that loops until it is told something new. Run as `python agent.py kafka|url ADDRESS`."""

import sys
import time

from stallwatch import Guard
from stallwatch.config import load_config

# Its own rules only observe, so nothing but an order from the fleet can pause it.
config = load_config(overrides={"policy.mode": "observe"})

with Guard(task_type="build", config=config, pause_timeout=200, **{sys.argv[1]: sys.argv[2]}) as guard:
    print(guard.session_id, flush=True)
    target = "all"
    while target == "all":
        verdict = guard.before_turn()
        if verdict.action == "pause":
            print(f"paused by {verdict.reason}", flush=True)
            note = guard.enforce(verdict).message
            target = note.partition("Use the target ")[2].split()[0]
        guard.turn(text=f"Building {target}.")
        result = "error: no rule to make target" if target == "all" else "ok"
        guard.tool_call("make", {"target": target}, result=result, status="error" if target == "all" else "ok")
        time.sleep(0.05)
    guard.end("completed", f"built {target}")
