"""Group commit. An insert costs about the same for one row as for a thousand, so waiting callers share one."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from time import time_ns
from typing import Generic

from stallwatch.store.connection import Connection
from stallwatch.store.tables import Record, Row, Table

# Encloses an insert, and raises if it cannot be trusted.
Confirming = Callable[[], AbstractContextManager[None]]


class TableWriter(Generic[Record]):
    """Runs one insert at a time. Rows that come meanwhile go together in the next."""

    def __init__(self, connection: Connection, table: Table[Record], confirming: Confirming = nullcontext) -> None:
        self._confirming = confirming
        self._connection = connection
        self._table = table
        self._waiting: list[Row] = []
        self._next_insert: Future[None] = Future()
        self._last_arrival = 0
        self._queue_lock = threading.Lock()
        self._insert_lock = threading.Lock()

    def write(self, records: Iterable[Record]) -> None:
        """Return once the records are on disk. If a shared insert fails, each of its callers gets the error."""
        rows = list(map(self._table.row, records))
        if not rows:
            return
        with self._queue_lock:
            self._waiting += rows
            insert = self._next_insert
        with self._insert_lock:
            if not insert.done():
                self._insert_waiting()
        insert.result()

    def _insert_waiting(self) -> None:
        with self._queue_lock:
            rows, insert = self._waiting, self._next_insert
            self._waiting, self._next_insert = [], Future()
        try:
            self._insert(rows)
        except BaseException as error:
            insert.set_exception(error)
        else:
            insert.set_result(None)

    def _insert(self, rows: list[Row]) -> None:
        # Each row gets its own nanosecond, so that the order of arrival can be told even if the clock steps back.
        first = max(time_ns(), self._last_arrival + 1)
        self._last_arrival = first + len(rows) - 1
        with self._confirming(), self._connection.client() as client:
            client.insert(
                self._table.name,
                [*zip(*rows, strict=True), list(range(first, first + len(rows)))],
                [*self._table.columns, "arrival"],
                column_type_names=[*self._table.columns.values(), "UInt64"],
                column_oriented=True,
                # The rows are batched already; the server's own buffer would only add a wait.
                settings={"async_insert": 0},
            )
