import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwatch.errors import UnreachableError
from stallwatch.store import MetricPoint, tables
from stallwatch.store.writer import TableWriter
from tests.support.commands import eventually


@pytest.mark.parametrize("is_store_away", [False, True])
def test_callers_who_wait_share_one_insert_and_its_outcome(store, is_store_away):
    writer = TableWriter(store._connection, tables.METRIC_HISTORY)
    insert, sizes, go_on = writer._insert, [], threading.Event()

    def slow_insert(rows):
        sizes.append(len(rows))
        go_on.wait()
        insert(rows)
        if is_store_away:
            store.close()

    writer._insert = slow_insert
    with ThreadPoolExecutor(9) as threads:

        def send(number):
            return threads.submit(writer.write, [MetricPoint(ts=number, name="rate", value=1.0, sample=1)])

        first = send(0)
        eventually(lambda: sizes)
        others = [send(number) for number in range(1, 9)]
        eventually(lambda: len(writer._waiting) == 8)
        go_on.set()
    assert sizes == [1, 8]
    assert first.exception() is None
    if is_store_away:
        assert all(isinstance(other.exception(), UnreachableError) for other in others)
    else:
        assert [other.exception() for other in others] == [None] * 8
        assert store.query("SELECT count() AS n FROM metric_history") == [{"n": 9}]
