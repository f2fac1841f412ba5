"""Loopback stand-ins for a webhook receiver, Slack and PagerDuty. Each refuses what the real one documents as wrong."""

import contextlib
import json
import re
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

ROUTING_KEY = "R0UT1NGKEY" + "x" * 22


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)


class Reply(NamedTuple):
    status: int
    text: str = ""
    headers: tuple = ()


class Receiver:
    """Accepts any JSON. Replies put into `script` are given first; `gate` holds every reply back while it is clear."""

    path = "/hook"

    def __init__(self, clock=time.time, port=0):
        self.clock, self.script, self.requests, self.accepted, self.violations = clock, [], [], [], []
        self.gate = threading.Event()
        self.gate.set()
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", port), self._handler())
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.path}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gate.set()
        self._server.shutdown()
        self._server.server_close()

    def judge(self, request):
        return Reply(204)

    def refuse(self, reply, why):
        self.violations.append(why)
        return reply

    def _answer(self, request):
        self.requests.append(request)
        self.gate.wait()
        with self._lock:
            if self.script:
                return self.script.pop(0)
            if request.headers.get("content-type") != "application/json":
                return self.refuse(Reply(415), "not JSON")
            reply = self.judge(request)
            if reply.status < 300:
                self.accepted.append(request.json)
            return reply

    def _handler(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                reply = receiver._answer(Request(self.path, headers, body, receiver.clock()))
                self.send_response(reply.status)
                for name, value in (*reply.headers, ("Content-Length", len(reply.text.encode()))):
                    self.send_header(name, value)
                with contextlib.suppress(ConnectionError):  # The sender was killed.
                    self.end_headers()
                    self.wfile.write(reply.text.encode())

            def log_message(self, *_):
                pass

        return Handler


class Slack(Receiver):
    """About one message a second, with short bursts."""

    path = "/services/T0000000/B0000000/s3cr3tW3bh00kT0k3n"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._times = []

    def judge(self, request):
        if request.path != self.path:
            return Reply(404, "no_service")
        if sum(at > request.at - 5 for at in self._times) >= 8:
            return self.refuse(Reply(429, "rate_limited", (("Retry-After", "5"),)), "too fast")
        if problem := self._problem(request.json):
            return self.refuse(Reply(400, "invalid_payload"), problem)
        self._times.append(request.at)
        return Reply(200, "ok")

    @staticmethod
    def texts(message):
        """Every text object of a message, with the most characters that it may have."""
        for block in message["blocks"]:
            if "text" in block:
                yield block["text"], 150 if block["type"] == "header" else 3000
            for field in block.get("fields", ()):
                yield field, 2000

    def shown(self, index=-1):
        return "\n".join(text["text"] for text, _ in self.texts(self.accepted[index]))

    def _problem(self, message):
        if not 0 < len(message["text"]) <= 40_000 or len(message["blocks"]) > 50:
            return "the message is empty or too long"
        if any(len(block.get("fields", ())) > 10 for block in message["blocks"]):
            return "too many fields"
        for text, limit in self.texts(message):
            if not 0 < len(text["text"]) <= limit:
                return f"a text of {len(text['text'])} characters"
            if re.search(r"&(?!amp;|lt;|gt;)", text["text"]):
                return "a bare or cut entity"
        return None


class PagerDuty(Receiver):
    """`pages` has one entry each time that someone would be woken, and `open` the alerts that are not resolved."""

    path = "/v2/enqueue"

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.pages, self.open, self._times = [], {}, []

    def judge(self, request):
        event = request.json
        if sum(at > request.at - 60 for at in self._times) >= 120:
            return self.refuse(Reply(429), "too fast")
        self._times.append(request.at)
        if event.get("routing_key") != ROUTING_KEY:
            return Reply(400, f"Invalid routing key {event.get('routing_key')}")
        if problem := self._problem(event, len(request.body)):
            return self.refuse(Reply(400, "Event object is invalid"), problem)
        key, action = event["dedup_key"], event["event_action"]
        if action == "trigger" and key not in self.open:
            self.pages.append(event)
            self.open[key] = "triggered"
        elif action != "trigger" and key not in self.open:
            self.violations.append(f"{action} of an alert that is not open")
        elif action == "acknowledge":
            self.open[key] = "acknowledged"
        elif action == "resolve":
            del self.open[key]
        return Reply(202, json.dumps({"status": "success", "dedup_key": key}))

    @staticmethod
    def _problem(event, size):
        if size > 512_000 or not 0 < len(event["dedup_key"]) <= 255:
            return "too large"
        if event["event_action"] != "trigger":
            return None if event["event_action"] in ("acknowledge", "resolve") else "unknown action"
        payload = event["payload"]
        if not 0 < len(payload["summary"]) <= 1024 or not payload["source"]:
            return "summary or source"
        if datetime.fromisoformat(payload["timestamp"]).tzinfo is None:
            return "timestamp"
        return None if payload["severity"] in ("critical", "error", "warning", "info") else "severity"
