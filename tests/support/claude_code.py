"""Runs the real Claude Code program against a scripted model on loopback."""

import importlib.util
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


def find_claude():
    """The program is over 300 MB, so it is not a development dependency."""
    if named := os.environ.get("STALLWATCH_TEST_CLAUDE"):
        return named
    sdk = importlib.util.find_spec("claude_agent_sdk")
    if sdk and (bundled := Path(sdk.origin).parent / "_bundled" / "claude").exists():
        return str(bundled)
    return pytest.skip("needs Claude Code: pip install claude-agent-sdk, or set STALLWATCH_TEST_CLAUDE to the program")


def run_claude(folder, settings, policy, *options):
    """`policy(heard)` gets the text of each message sent to the model, and returns an answer or (tool, input)."""
    program, heard_last = find_claude(), []

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            heard = _heard(request["messages"])
            if request.get("tools"):
                heard_last[:] = heard
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in _stream(policy(heard) if request.get("tools") else "ok", len(heard)):
                self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

        def log_message(self, *_):
            pass

    (folder / "settings.json").write_text(settings)
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "ANTHROPIC_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        command = [program, "-p", "Fix the ledger.", "--output-format", "json", "--settings", "settings.json", *options]
        try:
            run = subprocess.run(
                command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
        finally:
            server.shutdown()
    assert run.stdout, run.stderr
    return json.loads(run.stdout), heard_last


def _heard(messages):
    """One entry for each time that the model was asked, with all that it was told since its last response."""
    heard = [""]
    for message in messages:
        if message["role"] == "assistant":
            heard.append("")
        else:
            heard[-1] += json.dumps(message["content"])
    return heard


def _stream(reply, number):
    if isinstance(reply, str):
        block, delta, reason = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}, "end_turn"
    else:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": reply[0], "input": {}}
        delta, reason = {"type": "input_json_delta", "partial_json": json.dumps(reply[1])}, "tool_use"
    usage = {"input_tokens": 100, "output_tokens": 10}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
    yield {"type": "message_stop"}
