"""Installs the project as a user would, away from the checkout and with no lock file to help."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import eventually
from tests.support.script import Script
from tests.support.shared import ROOT

pytestmark = pytest.mark.timeout(600)


def install(folder, requirement):
    """A new environment, and a function that runs its programs in `folder`."""

    def run(program, *args, expect=0):
        done = subprocess.run([folder / "venv/bin" / program, *args], cwd=folder, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done

    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    run("pip", "install", "--quiet", "--no-compile", requirement)
    return run


def test_the_base_install_from_a_wheel(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    run = install(tmp_path, *tmp_path.glob("*.whl"))
    script = Script()
    for _ in range(4):
        script.step("look", {"at": "sky"}, "grey")
    (tmp_path / "runs.jsonl").write_bytes(script.end().jsonl())
    (tmp_path / "prompt.txt").write_text("Answer briefly.")

    assert "stuck_in_loop" in run("stallwatch", "scan", "runs.jsonl", "--fail-on", "P1", expect=1).stdout
    for command in (
        ["convert", "runs.jsonl"],
        ["calibrate", "runs.jsonl"],
        ["lint", "prompt.txt"],
        ["config", "check"],
    ):
        run("stallwatch", *command)
    run("python", "-c", "import stallwatch.testing; from stallwatch import Guard; Guard().turn(text='hello')")
    for command in (["demo", "--once"], ["serve"], ["worker", "--kafka", "127.0.0.1:1"], ["replay", "runs.jsonl"]):
        (line,) = run("stallwatch", *command, expect=2).stderr.splitlines()
        assert "needs the `server` extra" in line


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_server_extra_from_a_git_url(tmp_path, kafka_fleet):
    run = install(tmp_path, f"stallwatch[server] @ git+file://localhost{ROOT}")
    printed = run("stallwatch", "demo", "--once").stdout
    assert all(word in printed for word in ("P1", "P2", "P3", "SIMULATED"))

    script = Script()
    for _ in range(4):
        script.step("look", {"at": "sky"}, "grey")
    (tmp_path / "runs.jsonl").write_bytes(script.jsonl())
    command = [tmp_path / "venv/bin/stallwatch", "worker"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | kafka_fleet.env) as worker:
        try:
            subprocess.run(
                [command[0], "replay", "runs.jsonl"], cwd=tmp_path, env=os.environ | kafka_fleet.env, check=True
            )
            assert [alert["kind"] for alert in eventually(kafka_fleet.alerts, "an alert").values()] == ["stuck_in_loop"]
        finally:
            worker.terminate()
    assert worker.returncode == 0
