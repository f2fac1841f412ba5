"""ClickHouse over HTTP: a front over chDB in its own process, or the server in `STALLWATCH_TEST_CLICKHOUSE`."""

import os
import socket
import subprocess
import sys
import uuid
from urllib.parse import quote, urlsplit

import pytest

from stallwatch.store.connection import Connection
from tests.support.commands import eventually, free_port
from tests.support.shared import ROOT

PASSWORD = "s3cret/p@ss"


class ClickHouseFront:
    """`stop` is a kill -9. `start` comes back on the same port with the same data."""

    def __init__(self, folder):
        self.folder, self.port, self._process = folder, free_port(), None
        self.database = "stallwatch"

    @property
    def url(self):
        return f"http://default:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{self.database}"

    def start(self):
        if self._process is None:
            command = ["-m", "tests.support.clickhouse_front", str(self.folder), str(self.port), PASSWORD]
            self._process = subprocess.Popen([sys.executable, *command], cwd=ROOT)
            eventually(self._listens, "the ClickHouse front")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _listens(self):
        assert self._process.poll() is None, "the ClickHouse front exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture(scope="session")
def _clickhouse_front(tmp_path_factory):
    front = ClickHouseFront(tmp_path_factory.mktemp("clickhouse"))
    yield front
    front.stop()


@pytest.fixture
def clickhouse(_clickhouse_front):
    """The front, running, with a `url` that names a new database. For tests that stop and start it."""
    _clickhouse_front.start()
    _clickhouse_front.database = _new_database()
    return _clickhouse_front


@pytest.fixture
def clickhouse_url(request):
    """A new database on the real server if one is named, and on the front otherwise."""
    if not (server := os.environ.get("STALLWATCH_TEST_CLICKHOUSE")):
        yield request.getfixturevalue("clickhouse").url
        return
    database = _new_database()
    url = urlsplit(server)._replace(path=f"/{database}").geturl()
    yield url
    connection = Connection.server(url)
    with connection.client() as client:
        client.command(f"DROP DATABASE IF EXISTS {database} SYNC", use_database=False)
    connection.close()


def _new_database():
    return f"stallwatch_test_{uuid.uuid4().hex[:12]}"
