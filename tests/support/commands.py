"""Runs the `stallwatch` command as a user would."""

import json
import socket
import subprocess
import sys
import time

STALLWATCH = [sys.executable, "-m", "stallwatch"]


def stallwatch(*args, stdin=None, expect=0, **options):
    run = subprocess.run([*STALLWATCH, *map(str, args)], input=stdin, capture_output=True, text=True, **options)
    assert run.returncode == expect, run.stderr
    assert "Traceback" not in run.stderr
    return run


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(check, what="the condition", patience=90.0):
    """Poll until `check` gives something true, and return it. The patience only guards against a hang."""
    give_up_at = time.monotonic() + patience
    while not (outcome := check()):
        assert time.monotonic() < give_up_at, f"gave up waiting for {what}"
        time.sleep(0.05)
    return outcome
