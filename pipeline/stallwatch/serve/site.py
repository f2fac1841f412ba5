"""The whole site: every module's routes, on the services of a running server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.serve import dashboard
from stallwatch.serve.http import (
    api,
    check,
    control,
    coverage,
    decisions,
    openapi,
    otlp,
    pagerduty,
    prometheus,
    report,
    sessions,
)
from stallwatch.serve.http.access import ACCESS, Access, guard_routes, is_for_people, rule_of
from stallwatch.serve.http.app import (
    CLOCK,
    CONFIG,
    HEALTH,
    PIPELINE,
    ROUTER,
    STORE,
    RefusedError,
    errors_as_json,
    limit_bodies,
)
from stallwatch.serve.http.limits import keep_to_limits
from stallwatch.serve.service import Service

# A store in trouble may make a reply stale, but must not keep an operator waiting.
_FLUSH_SECONDS = 2
_ON_EVERY_SERVER = ("/healthz", "/metrics")


def base_app(config: Config, clock: Callable[[], float] = time.time) -> web.Application:
    """Access checks, limits and error replies, without services or routes."""
    # aiohttp takes a gzip body that is cut off for a whole one, so `read_body` decompresses.
    app = web.Application(middlewares=[errors_as_json], handler_args={"auto_decompress": False})
    app[CONFIG], app[CLOCK] = lambda: config, clock
    guard_routes(app, config)
    keep_to_limits(app)
    limit_bodies(app)
    return app


def build_app(service: Service) -> web.Application:
    backends = service.backends
    app = base_app(backends.config, backends.clock)
    app[STORE], app[ROUTER], app[HEALTH] = backends.store, backends.router, backends.monitor.snapshot
    app[PIPELINE], app[CONFIG] = service.pipeline, lambda: backends.config

    async def count_refusals(request: web.Request, response: web.StreamResponse) -> None:
        backends.monitor.current.requests_refused += "Retry-After" in response.headers

    app.on_response_prepare.append(count_refusals)
    app.middlewares.extend((_keep_to_roles, _show_latest))
    for module in (control, decisions, api, sessions, check, coverage, pagerduty, prometheus, report, openapi):
        app.add_routes(module.routes)
    app.add_routes(otlp.routes(service.pipeline, backends.config, backends.store.insert_unknown_spans))
    dashboard.mount(app)
    return app


async def reconfigure(app: web.Application, service: Service, config: Config) -> None:
    """Raises `ConfigError`, and then nothing has changed."""
    Access(config)
    await service.reconfigure(config)
    app[ACCESS].reload(config)


@web.middleware
async def _keep_to_roles(request: web.Request, handler: Handler) -> web.StreamResponse:
    callers, own = rule_of(request.match_info.handler).roles, request.app[CONFIG]().server.roles
    needed = ["web"] if "ingest" not in callers else ["ingest", "web"] if "viewer" in callers else ["ingest"]
    if request.path not in _ON_EVERY_SERVER and not set(needed) & set(own):
        raise RefusedError(421, f"this needs a server with the role {needed[0]}; this one has {', '.join(own)}")
    return await handler(request)


@web.middleware
async def _show_latest(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Summaries are stored about once a second. A reader should still see the events that were just accepted."""
    if (is_for_people(request) and request.path != "/v1/replay") or request.path == "/metrics":
        with suppress(StallwatchError, TimeoutError):
            await asyncio.wait_for(request.app[PIPELINE].flush(), _FLUSH_SECONDS)
    return await handler(request)
