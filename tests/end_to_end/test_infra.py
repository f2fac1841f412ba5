"""The files in infra/. No container is started: each one's command and settings run as a plain process.

Only addresses and paths are changed. The tests' own `[kafka]` settings and a destination are added.
"""

import json
import os
import re
import shutil
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.commands import eventually, free_port
from tests.support.pager import Pager
from tests.support.script import Script
from tests.support.serve import Serve
from tests.support.shared import ROOT, missing_program
from tests.support.traffic import interleaved, looping, working
from tests.support.workers import Workers

INFRA = ROOT / "infra"
TOKENS = {"STALLWATCH_OPERATOR_TOKEN": "on-call", "STALLWATCH_INGEST_TOKEN": "agents"}
ROLES = ("ingest", "sink", "router", "web")
CHART = (INFRA / "helm/stallwatch", "--set", "image=stallwatch,kafka=kafka:19092")


class Container(NamedTuple):
    args: list[str]
    env: dict[str, str]
    files: dict[str, str]


def tool(name, *args, env=None):
    path = shutil.which(name, path=f"{ROOT / '.cache/tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if not path:
        missing_program(f"{name} is missing; .ci/run shows how to get it")
    run = subprocess.run([path, *map(str, args)], env=os.environ | (env or {}), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def compose_containers():
    env = TOKENS | {"CLICKHOUSE_PASSWORD": "one", "POSTGRES_PASSWORD": "two"}
    described = tool("docker-compose", "-f", INFRA / "compose.yaml", "config", "--format", "json", env=env)
    return {
        name: Container(
            service["command"],
            service["environment"],
            {volume["target"]: Path(volume["source"]).read_text() for volume in service["volumes"]},
        )
        for name, service in json.loads(described)["services"].items()
        if "build" in service
    }


def helm_containers(*values):
    objects = list(yaml.safe_load_all(tool("helm", "template", "test", *CHART, *values)))
    (files,) = (each["data"] for each in objects if each["kind"] == "ConfigMap")
    secret = TOKENS | {"STALLWATCH_CLICKHOUSE": "outside", "STALLWATCH_POSTGRES": "outside"}
    containers = {}
    for each in objects:
        if each["kind"] == "Deployment":
            (spec,) = each["spec"]["template"]["spec"]["containers"]
            env = {entry["name"]: entry["value"] for entry in spec["env"]} | (secret if "envFrom" in spec else {})
            mounted = {f"{spec['volumeMounts'][0]['mountPath']}/{name}": text for name, text in files.items()}
            containers[each["metadata"]["name"].removeprefix("test-")] = Container(spec["args"], env, mounted)
    return containers


@contextmanager
def started(containers, folder, fleet, clickhouse_url, postgres_url):
    """Gives the pager, the servers by name, and the worker."""
    addresses = {"KAFKA": fleet.broker.address, "CLICKHOUSE": clickhouse_url, "POSTGRES": postgres_url}
    with ExitStack() as running:
        pager, servers = running.enter_context(Pager()), {}
        for name, (args, env, files) in containers.items():
            file = folder / f"{name}.toml"
            file.write_text(files[env["STALLWATCH_CONFIG"]] + pager.config)
            env = {key: addresses.get(key.removeprefix("STALLWATCH_"), value) for key, value in env.items()}
            env |= {"STALLWATCH_CONFIG": str(file)} | fleet.env
            command, *args = (str(free_port()) if arg == "8765" else arg for arg in args)
            if command == "worker":
                worker = running.enter_context(Workers(fleet, folder / name)).start(*args, **env)
            else:
                assert command == "serve"
                port = int(args[args.index("--port") + 1])
                servers[name] = Serve(folder / name, *args, env=env, port=port)
                servers[name].launch()
                running.callback(servers[name].kill)
        for server in servers.values():
            running.enter_context(server)
        yield pager, servers, worker.wait_ready()


def page_and_resume(pager, *, ingest, web):
    ingest.send(looping(Script("stuck", at=time.time())).events)
    eventually(pager.paged, "the page")
    pause = ingest.get("/v1/sessions/stuck/control")
    assert pause["control"] == "paused"
    with ThreadPoolExecutor() as guard:
        heard = guard.submit(ingest.get, f"/v1/sessions/stuck/control?wait=60&after={pause['decision']['decision_id']}")
        eventually(lambda: web.get("/v1/sessions/stuck").get("events"), "the session to be stored")
        web.post("/v1/sessions/stuck/resume")
        assert heard.result()["control"] == "running"
    assert [page["kind"] for page in pager.pages] == ["stuck_in_loop"]


@pytest.fixture(scope="module")
def clickhouse_url(_clickhouse_front):
    _clickhouse_front.start()
    return f"{_clickhouse_front.url}_infra"


@pytest.fixture(scope="module")
def compose(kafka, _postgres_server, clickhouse_url, tmp_path_factory):
    _postgres_server.start()
    folder, containers = tmp_path_factory.mktemp("compose"), compose_containers()
    with started(
        containers, folder, kafka.fleet(), f"{clickhouse_url}_compose", _postgres_server.new_database()
    ) as site:
        pager, servers, _ = site
        history = [working(Script(f"s{number}", at=time.time() - 99), 3).end() for number in range(25)]
        servers["serve"].send(interleaved(history))
        page_and_resume(pager, ingest=servers["serve"], web=servers["serve-2"])
        yield site


def test_compose_has_two_servers_that_need_no_disk(compose):
    _, servers, _ = compose
    assert sorted(server.prometheus()["stallwatch_leader"] for server in servers.values()) == [0, 1]
    assert [server.data.exists() for server in servers.values()] == [False, False]


def test_every_query_of_the_grafana_dashboard_answers(compose, tmp_path):
    if not shutil.which("prometheus"):
        missing_program("prometheus is missing: apt-get install prometheus")
    dashboard, port = json.loads((INFRA / "grafana/stallwatch.json").read_text()), free_port()
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries += re.findall(r"label_values\((\w+)", json.dumps(dashboard["templating"]))
    job = {
        "job_name": "stallwatch",
        "scrape_interval": "1s",
        "authorization": {"credentials": TOKENS["STALLWATCH_INGEST_TOKEN"]},
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}" for server in compose[1].values()]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def answers(query):
        query = query.replace("$job", "stallwatch").replace("$__rate_interval", "1m")
        with suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") as reply:
                return json.load(reply)["data"]["result"]

    assert len(queries) > 20
    command.append(f"--web.listen-address=127.0.0.1:{port}")
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            for query in queries:
                eventually(lambda query=query: answers(query), f"an answer to {query}")
        finally:
            prometheus.kill()


def test_sighup_reloads_each_process_and_the_servers_see_which_differ(compose):
    pager, servers, worker = compose
    watcher, processes = servers["serve"], {"worker": worker, **servers}
    files = {name: Path(watcher.env["STALLWATCH_CONFIG"]).with_stem(name) for name in processes}

    def reload(name, text):
        files[name].write_text(f"{files[name].read_text().partition('[detection]')[0]}[detection]\n{text}")
        return processes[name].reload()

    def see(**gauges):
        wanted = {f"stallwatch_{name}": value for name, value in gauges.items()}
        eventually(lambda: wanted.items() <= watcher.prometheus().items(), str(gauges))

    assert "did you mean `detection.repeats`" in reload("worker", "repeat = 9")
    see(detection_settings=1, configs_refused=1)
    assert "changed: detection.repeats" in reload("worker", "repeats = 9")
    see(detection_settings=2, configs_refused=0)
    for name in servers:
        reload(name, "repeats = 9")
    see(detection_settings=1)
    watcher.send(looping(Script("patient", at=time.time()), 12).events)
    # Once the history has a baseline the session is also too long, and that alert can arrive first.
    eventually(lambda: "patient" in pager.paged(), "its page")
    loops = [page for page in pager.pages if (page["session_id"], page["kind"]) == ("patient", "stuck_in_loop")]
    assert [page["seq"] for page in loops] == [2 * 9]


def test_helm_accepts_the_chart_and_its_defaults_have_every_role():
    assert "0 chart(s) failed" in tool("helm", "lint", "--strict", *CHART)
    assert set(helm_containers()["all"].args) >= set(ROLES)


def test_the_chart_runs_with_a_server_for_each_role(kafka_fleet, clickhouse_url, postgres_url, tmp_path):
    apart = {"all": None} | {role: {"roles": [role], "replicas": 1, "resources": {}} for role in ROLES}
    containers = helm_containers("--set-json", f"servers={json.dumps(apart)}")
    with started(containers, tmp_path, kafka_fleet, f"{clickhouse_url}_helm", postgres_url) as (pager, servers, _):
        page_and_resume(pager, ingest=servers["ingest"], web=servers["web"])
        figures = {role: server.prometheus() for role, server in servers.items()}
        assert {role for role in ROLES if figures[role]["stallwatch_leader"]} == {"router"}
        assert {role for role in ROLES if figures[role]["stallwatch_events_total"]} == {"sink"}
        operator = {"Authorization": "Bearer on-call"}
        for role, server in servers.items():
            assert server.get("/healthz")["status"] == "ok"
            assert server.request("POST", "/v1/events", b"", operator).status == (200 if role == "ingest" else 421)
            assert server.request("GET", "/v1/alerts", None, operator).status == (200 if role == "web" else 421)
