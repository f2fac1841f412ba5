"""The health page: lag, failed deliveries and dead letters. A store that is down is something to show, not an error."""

from aiohttp import web

from stallwatch.errors import UnreachableError
from stallwatch.store import Store
from stallwatch.web.dashboard.rendering import page, render_page
from stallwatch.web.services import with_store

_LATEST_LETTERS = """
    SELECT place, reason, leftUTF8(record, 500) AS beginning, arrived_at, count() OVER () AS total
    FROM dead_letters ORDER BY arrived_at DESC, place LIMIT 20
"""


@page
async def show_health(request: web.Request) -> web.Response:
    letters, is_empty, store_problem = [], False, None
    try:
        letters = await with_store(request, Store.query, _LATEST_LETTERS)
        is_empty = not await with_store(request, Store.query, "SELECT 1 FROM sessions LIMIT 1")
    except UnreachableError as error:
        store_problem = str(error)
    return await render_page(request, "health.html", letters=letters, is_empty=is_empty, store_problem=store_problem)
