"""From a loop to a page to a person and back to the agent."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.commands import eventually, stallwatch
from tests.support.deployment import deploy
from tests.support.script import Script
from tests.support.traffic import working

TOKENS = {"STALLWATCH_INGEST_TOKEN": "agents", "STALLWATCH_OPERATOR_TOKEN": "on-call"}


@contextmanager
def looping_agent(transport, address, env):
    command = [sys.executable, Path(__file__).with_name("agent.py"), transport, address]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def fleet_site(kafka, tmp_path_factory):
    """With the embedded store, which `--kafka` also works with."""
    config = "[metrics]\nevaluate_seconds = 0.5\n"
    with deploy(tmp_path_factory.mktemp("fleet"), kafka.fleet(), workers=1, env=TOKENS, config=config) as site:
        yield site


def pause_page_resume_finish(site, agent, *, while_paused=lambda: None):
    session_id = agent.stdout.readline().strip()
    assert agent.stdout.readline() == "paused by order\n"
    eventually(lambda: session_id in site.pager.paged(), "the page")
    while_paused()
    assert site.serve.get(f"/v1/sessions/{session_id}")["control"] == "paused"
    assert agent.poll() is None

    resume = ("session", "resume", session_id, "--by", "ana", "--note", "Use the target install instead.")
    stallwatch(*resume, cwd=site.serve.folder, env=site.serve.env)
    assert agent.wait(120) == 0

    session = eventually(lambda: (found := site.serve.get(f"/v1/sessions/{session_id}")).get("ended") and found)
    assert (session["outcome"], session["result"], session["control"]) == ("completed", "built install", "running")
    assert [alert["kind"] for alert in session["alerts"]] == ["stuck_in_loop"]
    assert session["decision"]["by"] == "ana"
    (incident,) = site.serve.get(f"/v1/incidents?session_id={session_id}")["incidents"]
    assert incident["resolution"] == "resumed"
    rate = "escalation_to_human_rate_from_stuck_sessions_percent"
    eventually(lambda: site.serve.get("/v1/metrics")[rate] == 100, "the escalation to count")


def test_an_agent_on_kafka_is_paused_by_the_fleet_and_resumed_with_a_note(fleet_site):
    with looping_agent("kafka", fleet_site.fleet.broker.address, fleet_site.fleet.env) as agent:
        pause_page_resume_finish(fleet_site, agent)


def test_an_agent_on_http_stays_paused_through_a_crash_of_the_embedded_server(tmp_path):
    def crash():
        site.serve.kill()
        site.serve.start()

    with (
        deploy(tmp_path, env=TOKENS) as site,
        looping_agent("url", site.serve.url, {"STALLWATCH_INGEST_TOKEN": "agents"}) as agent,
    ):
        pause_page_resume_finish(site, agent, while_paused=crash)


def test_baselines_from_the_store_reach_the_workers(fleet_site):
    serve, fleet = fleet_site.serve, fleet_site.fleet
    now = time.time()
    usual = [working(Script(f"usual-{number}", "triage", now - 600), 3).end() for number in range(20)]
    serve.send([event for script in usual for event in script.events])
    eventually(lambda: any(each["sessions"] == 20 for each in fleet.values(fleet.topics.baselines)), "the baseline")
    long = working(Script("long", "triage", now), 10)

    def is_paged():
        serve.send(working(long, 1).events)
        return "long" in fleet_site.pager.paged("turn_count_anomaly")

    eventually(is_paged, "the anomaly")
    assert serve.get("/v1/sessions/long")["control"] == "paused"


def test_a_deleted_session_is_forgotten_by_its_worker_too(fleet_site):
    serve, script = fleet_site.serve, working(Script("private"), 3)
    serve.send(script.events)
    fleet_site.drain()
    reply = serve.request("DELETE", "/v1/sessions/private", headers={"Authorization": "Bearer on-call"})
    assert reply.status == 200
    serve.send(script.events[:1])
    fleet_site.drain()
    assert serve.get("/v1/sessions/private")["events"] == 1
