"""A thin HTTP front over chDB: as much of a ClickHouse server as clickhouse-connect uses.

Run as `python -m tests.support.clickhouse_front FOLDER PORT PASSWORD`.
"""

import base64
import email.parser
import email.policy
import io
import re
import sys
import tempfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import chdb
import lz4.frame

INSERT = re.compile(rb"(INSERT INTO [^\n]*) FORMAT Native\n")
WRONG_PASSWORD = "Code: 516. DB::Exception: Authentication failed: password is incorrect. (AUTHENTICATION_FAILED)"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # Tests kill our clients.
            super().handle()

    def do_POST(self):
        fields = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        body = self.read_body()
        if self.headers.get_content_type() == "multipart/form-data":
            fields, body = fields | self.form(body), b""
        if self.headers["Authorization"] != self.server.authorization:
            return self.refuse(403, WRONG_PASSWORD)
        try:
            self.reply(200, self.run(fields, body))
        except RuntimeError as error:
            self.refuse(500, str(error))

    do_GET = do_POST  # noqa: N815

    def run(self, fields, body):
        engine = chdb.connect(self.server.folder)
        try:
            if database := fields.get("database"):
                engine.query(f"USE `{database}`")
            if insert := INSERT.match(body):
                with tempfile.NamedTemporaryFile(buffering=0) as rows:
                    rows.write(body[insert.end() :])
                    engine.query(f"{insert[1].decode()} FROM INFILE '{rows.name}' FORMAT Native")
                return b""
            params = {name.removeprefix("param_"): value for name, value in fields.items() if name.startswith("param_")}
            return engine.query(fields.get("query", "") + body.decode(), "TabSeparated", params=params).bytes()
        finally:
            engine.close()

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        body = b"".join(chunks)
        return lz4.frame.open(io.BytesIO(body)).read() if self.headers["Content-Encoding"] == "lz4" else body

    def form(self, body):
        head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        parts = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(head + body).iter_parts()
        return {
            part.get_param("name", header="content-disposition"): part.get_payload(decode=True).decode()
            for part in parts
        }

    def refuse(self, status, message):
        code = re.search(r"Code: (\d+)", message)
        self.reply(status, message.encode(), {"X-ClickHouse-Exception-Code": code[1] if code else "0"})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main(folder, port, password):
    # The engine stops when its last connection closes.
    keeps_engine_running = chdb.connect(folder)
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    server.folder = folder
    server.authorization = "Basic " + base64.b64encode(f"default:{password}".encode()).decode()
    try:
        server.serve_forever()
    finally:
        keeps_engine_running.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
