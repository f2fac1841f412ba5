"""The headline figures may not fall."""

import json
import shlex
import subprocess
import sys

from tests.support.commands import STALLWATCH
from tests.support.shared import SHARED, needs_shared

pytestmark = needs_shared


def score(what):
    # The scorer runs the peers' rules too, which takes most of its time; only ours is needed here.
    program = "import score, sys; score.PEERS.clear(); sys.argv[0] = 'score'; score.main()"
    arguments = [what, SHARED / what, "--json", "--run", shlex.join([*STALLWATCH, "scan", "--json"])]
    run = subprocess.run(
        [sys.executable, "-B", "-c", program, *arguments],
        cwd=SHARED / "tools",
        capture_output=True,
        text=True,
        check=True,
    )
    return json.loads(run.stdout)["stallwatch"]


def test_the_corpus():
    figures = score("corpus")
    assert figures["caught"] >= 85
    assert figures["saved"] >= 40
    assert figures["interrupted"] <= 0.5


def test_the_cases():
    assert score("cases")["wrong"] == ""
