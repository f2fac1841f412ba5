#!/usr/bin/env python3
"""Runs a one-node Apache Kafka in KRaft mode on loopback, without Docker.

    python infra/local_kafka.py [--port 9092] [--dir DIR] [--set KEY=VALUE]...

Needs Java 17 or later, and Maven for the first run, which copies Kafka's jars to `.cache/`.
The script becomes the broker's process, so Ctrl-C and SIGTERM stop the broker cleanly.
"""

import argparse
import base64
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

KAFKA_VERSION = "4.1.1"
CACHE = Path(__file__).resolve().parents[1] / ".cache"
JARS = CACHE / f"kafka-{KAFKA_VERSION}"

_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>kafka-jars</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
"""
_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"

# A development broker shares its machine: the optimising compiler and a parallel collector cost more than they give.
_JAVA_OPTIONS = ("-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")


def missing_programs() -> str | None:
    """What to install before a broker can start, or None."""
    needed = ("java",) if JARS.is_dir() else ("java", "mvn")
    if missing := [program for program in needed if not shutil.which(program)]:
        return (
            f"a local Kafka needs {' and '.join(missing)}: install Java 17+ and Maven "
            "(apt install default-jre-headless maven, or brew install openjdk maven)"
        )
    return None


def fetch_jars() -> None:
    if JARS.is_dir():
        return
    print(f"Fetching Kafka {KAFKA_VERSION} with Maven, once...", file=sys.stderr)
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        (Path(scratch) / "pom.xml").write_text(_POM)
        _run("Maven", ["mvn", "-B", "-q", _COPY_GOAL, "-DincludeScope=runtime", "-DoutputDirectory=jars"], scratch)
        # Renamed last, so that an interrupted download is never taken for a whole one.
        if not JARS.is_dir():
            (Path(scratch) / "jars").rename(JARS)


def broker_settings(folder: Path, port: int) -> dict[str, str]:
    controller = f"127.0.0.1:{_free_port()}"
    return {
        "process.roles": "broker,controller",
        "node.id": "1",
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "inter.broker.listener.name": "CLIENT",
        "listeners": f"CLIENT://127.0.0.1:{port},CONTROLLER://{controller}",
        "listener.security.protocol.map": "CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        "log.dirs": (folder / "log").as_posix(),
        "offsets.topic.replication.factor": "1",
        "offsets.topic.num.partitions": "1",
        "transaction.state.log.replication.factor": "1",
        "transaction.state.log.min.isr": "1",
        "share.coordinator.state.topic.replication.factor": "1",
        "group.initial.rebalance.delay.ms": "0",
        # After a kill -9 the controller waits this long before it lets the same broker register again.
        "broker.session.timeout.ms": "4000",
        "broker.heartbeat.interval.ms": "500",
    }


def become_broker(folder: Path, settings: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    properties = folder / "server.properties"
    properties.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    java = ["java", *_JAVA_OPTIONS, "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", str(JARS / "*")]
    if not (folder / "log" / "meta.properties").exists():
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        formatter = ["kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "-c", str(properties)]
        _run("Formatting the log folder", [*java, *formatter], folder)
    os.execvp("java", [*java, "kafka.Kafka", str(properties)])


def _run(what: str, command: list[str], folder: str | Path) -> None:
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{what} failed:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--dir", type=Path, default=CACHE / "kafka-data", help="where the broker keeps its data")
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="KEY=VALUE", help="a property")
    parser.add_argument("--fetch-only", action="store_true", help="fetch the jars and exit")
    options = parser.parse_args()
    if problem := missing_programs():
        sys.exit(problem)
    fetch_jars()
    if options.fetch_only:
        return
    if _is_taken(options.port):
        sys.exit(f"127.0.0.1:{options.port} is in use; choose another with --port")
    folder = options.dir.resolve()
    print(f"Starting Kafka {KAFKA_VERSION} on 127.0.0.1:{options.port}, with its data in {folder}", flush=True)
    become_broker(folder, broker_settings(folder, options.port) | dict(options.set))


if __name__ == "__main__":
    main()
