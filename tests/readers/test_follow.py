import json
import os

import pytest

from stallwatch.errors import InputError
from stallwatch.readers import ReadReport, follow
from tests.support.transcripts import (
    STEPS,
    atif,
    calls,
    claude_code,
    codex,
    jsonl,
    mini_swe_agent,
    openai_chat,
    openhands,
    openhands_sdk,
    otel,
    outline,
    own_events,
    read,
    save,
)


class Follower:
    def __init__(self, folder):
        self.report, self.events = ReadReport(), []
        self._batches = follow([folder], self.report, interval=0)

    def catch_up(self):
        while batch := next(self._batches):
            self.events += batch
        return self.events


@pytest.mark.parametrize("write", [own_events, claude_code, codex, openhands, openhands_sdk, otel])
def test_a_file_that_grows_in_pieces_gives_the_events_of_the_whole(tmp_path, write):
    follower, content = Follower(tmp_path), jsonl(write(STEPS))
    for start in range(0, len(content), 97):
        with (tmp_path / "run.jsonl").open("ab") as file:
            file.write(content[start : start + 97])
        follower.catch_up()
    whole, _ = read(tmp_path)
    assert [(e.session_id, e.seq) for e in follower.events] == [(e.session_id, e.seq) for e in whole]
    assert [call.result for call in calls(follower.events)] == [output for _, output in STEPS]
    assert follower.report.dead_letters == []


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(("write", "key"), [(atif, "steps"), (mini_swe_agent, "messages"), (openai_chat, "messages")])
def test_a_document_that_is_written_anew_gives_each_event_once(tmp_path, write, key, indent):
    follower, [document] = Follower(tmp_path), write(STEPS)
    for length in range(2, len(document[key]) + 1):
        text = json.dumps({**document, key: document[key][:length], "info": {}}, indent=indent)
        for written in (text[:50], text):
            (tmp_path / "run.json").write_text(written)
            follower.catch_up()
    assert [event.seq for event in follower.events] == list(range(len(follower.events)))
    assert [call.result for call in calls(follower.events)] == [output for _, output in STEPS]
    assert follower.report.dead_letters == []


def test_new_files_rotation_and_bad_lines(tmp_path):
    follower = Follower(tmp_path)
    assert follower.catch_up() == []
    log = save(tmp_path / "new" / "log", own_events(STEPS))
    (tmp_path / "notes.md").write_text("# Notes")
    assert len(follower.catch_up()) == 8
    log.write_bytes(jsonl([{"session_id": "next", "type": "turn", "role": "user"}]) + b"oops\n")
    assert outline(follower.catch_up()[8:]) == "user"
    follower.catch_up()
    assert [letter.place[-5:] for letter in follower.report.dead_letters] == ["log:2"]
    assert [path[-8:] for path, _ in follower.report.skipped] == ["notes.md"]


def test_a_transcript_that_wakes_after_a_long_time_repeats_only_copies(tmp_path):
    lines = claude_code(STEPS)
    os.utime(save(tmp_path / "s1.jsonl", lines[:3]), (0, 0))
    follower = Follower(tmp_path)
    before = list(follower.catch_up())
    save(tmp_path / "s1.jsonl", lines)
    assert follower.catch_up() == before + read(tmp_path)[0]


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="cannot follow"):
        Follower(tmp_path / "missing").catch_up()
