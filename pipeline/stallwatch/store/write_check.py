"""Notices the failed writes that the embedded engine ignores, and undoes their damage.

chDB 4.5 checks for free space first, but carries on if a write then fails, as when the disk fills in between. An insert
is confirmed with its files cut short, and a merge replaces good parts with a damaged one. The engine does count such
writes. Loading a table again sets its damaged parts aside and brings back those that they replaced, as long as that
happens within the tables' `old_parts_lifetime`.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stallwatch.errors import UnreachableError
from stallwatch.store.connection import Connection, StoreError

_FAILED_WRITES = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"
# Merges run in the background, so their failures are found only by looking.
_LOOK_SECONDS = 2.0


class WriteCheck:
    def __init__(self, connection: Connection, tables: Sequence[str]) -> None:
        self._connection = connection
        self._tables = tables
        self._mended = self._failed_writes()
        self._mending = threading.Lock()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="stallwatch-write-check", daemon=True)
        self._watcher.start()

    @contextmanager
    def confirming(self) -> Iterator[None]:
        """Fail the enclosed insert if any write may have failed meanwhile."""
        before = self._mended
        yield
        if self._mend() != before:
            raise StoreError(f"{self._connection.name} could not write a file; is the disk full?")

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()

    def _watch(self) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            with suppress(UnreachableError):
                self._mend()

    def _mend(self) -> int:
        with self._mending:
            if (failed := self._failed_writes()) != self._mended:
                with self._connection.client() as client:
                    for table in self._tables:
                        client.command(f"DETACH TABLE IF EXISTS {table} SYNC")
                        client.command(f"ATTACH TABLE IF NOT EXISTS {table}")
                self._mended = failed
            return failed

    def _failed_writes(self) -> int:
        with self._connection.client() as client:
            return int(client.query(_FAILED_WRITES).result_rows[0][0])
