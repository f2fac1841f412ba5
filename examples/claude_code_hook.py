"""Sends the hook what Claude Code sends during a loop, and prints its answers. Claude Code itself is not needed."""

import json
import subprocess
import sys
from tempfile import TemporaryDirectory


def hook(folder: str, event: str, **fields: object) -> dict:
    command = [sys.executable, "-m", "stallwatch", "hook", "claude-code", "--state", folder]
    given = json.dumps({"session_id": "example", "hook_event_name": event, **fields})
    answer = subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout
    print(f"{event}: {answer}", end="")
    return json.loads(answer)


with TemporaryDirectory() as folder:
    for number in range(10):
        call = {"tool_name": "Bash", "tool_input": {"command": "make check"}, "tool_use_id": f"toolu_{number}"}
        if hook(folder, "PreToolUse", **call).get("continue") is False:
            break
        hook(folder, "PostToolBatch", tool_calls=[call | {"tool_response": "1 test failed"}])
