"""A file size limit makes writes fail after the engine has found free space, as a disk that is just filling does."""

import resource
from contextlib import contextmanager, suppress

import pytest

from stallwatch.errors import UnreachableError
from tests.support.commands import eventually
from tests.support.script import Script
from tests.support.traffic import working


@contextmanager
def files_cut_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_an_insert_that_was_not_written_whole_is_refused_and_can_be_repeated(store):
    first, second = Script("first").events, Script("second").events
    store.insert_events(first)
    # Room for the rows on their way in, but not for all the files of their part.
    with pytest.raises(UnreachableError, match="could not write a file"), files_cut_at(600):
        store.insert_events(second)
    store.insert_events(second)
    assert [each.event for each in store.history(["first", "second"])] == first + second


def test_a_merge_that_was_not_written_whole_loses_nothing(store):
    scripts = [working(Script(f"s{number}"), 20) for number in range(3)]
    for script in scripts:
        store.insert_events(script.events)
    with files_cut_at(1), store._connection.client() as client:
        client.command("OPTIMIZE TABLE event_rows FINAL")

    def read_all():
        with suppress(UnreachableError):
            return [each.event for each in store.history(script.session_id for script in scripts)]

    assert eventually(read_all, "the store to mend itself", 25) == [event for each in scripts for event in each.events]
