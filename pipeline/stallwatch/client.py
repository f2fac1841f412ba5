"""How commands find and call a running `serve`. Needs only the standard library."""

import http.client
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from stallwatch.config import Config
from stallwatch.errors import ConfigError, StallwatchError, UnreachableError

ADDRESS_FILE = "serve.url"


class ServerError(StallwatchError):
    """The server refused a request. With `retry_after` it asks to be tried again after that many seconds."""

    def __init__(self, message: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Client:
    def __init__(self, url: str, token: str | None = None, *, timeout: float = 120) -> None:
        self._timeout = timeout
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._parts = urlsplit(self.url)
            self._port = self._parts.port
        except ValueError as error:
            raise ConfigError(f"{url!r} is not a URL: {error}") from None
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname:
            raise ConfigError(f"{url!r} is not a URL like http://127.0.0.1:8765")

    def get(self, path: str, query: Mapping[str, Any] | None = None) -> Any:
        """The JSON reply. In `query`, None is left out and a list repeats its key."""
        return self.request("GET", path, query=query)

    def post(self, path: str, body: object = None) -> Any:
        return self.request("POST", path, msgspec.json.encode({} if body is None else body))

    def delete(self, path: str) -> Any:
        return self.request("DELETE", path)

    def request(self, method: str, path: str, body: bytes | None = None, query: Mapping[str, Any] | None = None) -> Any:
        pairs = urlencode({key: value for key, value in (query or {}).items() if value is not None}, doseq=True)
        target = self._parts.path + path + (f"?{pairs}" if pairs else "")
        connect = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(self._parts.hostname or "", self._port, timeout=self._timeout)) as connection:
                connection.request(method, target, body, {"Content-Type": "application/json", **self._headers})
                response = connection.getresponse()
                return self._read(response, response.read())
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or error
            raise UnreachableError(f"stallwatch serve at {self.url} does not answer: {reason}") from None

    def _read(self, response: http.client.HTTPResponse, body: bytes) -> Any:
        try:
            reply = json.loads(body or b"{}")
        except ValueError:
            reply = None
        if response.status < 300 and reply is not None:
            return reply
        problem = reply.get("error") if isinstance(reply, dict) else None
        if response.status == 401:
            problem = "it needs a valid token; set STALLWATCH_TOKEN"
        wait = response.getheader("Retry-After", "")
        message = f"{self.url}: {problem or f'HTTP {response.status}, and no reply from stallwatch'}"
        raise ServerError(message, response.status, float(wait) if wait.isdecimal() else None)


def segment(name: str) -> str:
    """An id as one part of a path."""
    return quote(name, safe="")


def running_server(config: Config, url: str | None = None) -> Client | None:
    """The server at `url`, or the one that holds the data folder. None if there is neither."""
    url = url or _announced_address(Path(config.store.data))
    return _client(config, url) if url else None


def require_server(config: Config, url: str | None = None) -> Client:
    """Like `running_server`, but falls back on `$STALLWATCH_URL` and then on the configured address."""
    fallback = os.environ.get("STALLWATCH_URL") or local_url(config.server.host, config.server.port)
    return running_server(config, url) or _client(config, fallback)


def local_url(host: str, port: int) -> str:
    """How this machine reaches a server that listens on `host`."""
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def announce(folder: Path, url: str) -> Iterator[None]:
    """Leave the server's address in its data folder. The lock dies with the process, so no stale address is used."""
    import fcntl  # Not at the top: the guard uses this module on Windows too.

    try:
        (folder / ADDRESS_FILE).write_text(url)
    except OSError as error:
        raise UnreachableError(f"cannot write to the data folder {folder}: {error.strerror}") from None
    with (folder / ADDRESS_FILE).open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            (folder / ADDRESS_FILE).unlink(missing_ok=True)


def _announced_address(folder: Path) -> str | None:
    try:
        with (folder / ADDRESS_FILE).open() as file:
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
    except OSError:
        pass
    return None


def _client(config: Config, url: str) -> Client:
    tokens = os.environ.get("STALLWATCH_TOKEN", "").split() or config.server.tokens("operator")
    return Client(url, tokens[0] if tokens else None)
