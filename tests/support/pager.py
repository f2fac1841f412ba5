"""A webhook on loopback that notes every page and when it came."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Pager:
    """Set `status` to make it fail."""

    def __init__(self):
        self.pages, self.arrived_at, self.status = [], {}, 200
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.pager = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"
        # Without grouping, each alert is a request of its own.
        self.config = f'[alerting]\ngroup_seconds = 0\n[[destinations]]\ntype = "webhook"\nurl = "{self.url}"\n'

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def paged(self, kind="stuck_in_loop"):
        """The sessions with a page of this kind."""
        return {page["session_id"] for page in list(self.pages) if page["kind"] == kind}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Senders get killed in the middle of a request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        pager = self.server.pager
        page, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), pager.status
        if status < 300:
            pager.arrived_at.setdefault(page["alert_id"], time.time())
            pager.pages.append(page)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def pager():
    with Pager() as running:
        yield running
