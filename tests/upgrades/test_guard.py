import json
import shutil
from pathlib import Path

from stallwatch import AllOf, AnyOf, ArtifactProduced, Done, StateReached, UserConfirmed, WithinTolerance
from stallwatch.adapters.claude_code.hooks import HookOptions, answer_hook
from stallwatch.config import Config

V1 = Path(__file__).parent / "v1" / "guard"


def test_termination_criteria():
    either = AnyOf([ArtifactProduced("out.csv", 2), UserConfirmed()])
    when = AllOf([StateReached("stage", "booked"), WithinTolerance("difference", 0, 0.01), either])
    assert Done.from_json((V1 / "done.json").read_text()) == Done(when, 3, "adjust")


def test_a_claude_code_session_goes_on_with_the_last_call_of_its_budget(tmp_path):
    folder = shutil.copytree(V1 / "claude-code", tmp_path / "state")
    call = {"tool_name": "Bash", "tool_input": {"command": "date"}, "tool_use_id": "t2", "tool_response": "Monday"}
    event = {"session_id": "s1", "hook_event_name": "PostToolBatch", "tool_calls": [call]}
    reply = answer_hook(json.dumps(event).encode(), Config(), HookOptions(folder, "claude-code"))
    assert "The budget of 3 tool calls is spent" in reply["hookSpecificOutput"]["additionalContext"]
