import json

import jsonschema
import msgspec
import pytest

from schemas.generate import FOLDER, MODELS, schema_text
from stallwatch.events import encode_event
from tests.support.detection import alerts_of
from tests.support.script import Script


def validator(name):
    return jsonschema.Draft202012Validator(json.loads((FOLDER / f"{name}.schema.json").read_text()))


@pytest.mark.parametrize("name", MODELS)
def test_the_committed_schema_is_current(name):
    assert (FOLDER / f"{name}.schema.json").read_text(encoding="utf-8") == schema_text(name), "run `make schemas`"


def test_what_we_write_is_valid():
    script = Script()
    for _ in range(4):
        script.step("look", {"at": "sky"}, "grey")
    script.end("budget_exhausted")
    for event in script.events:
        validator("event.v1").validate(json.loads(encode_event(event)))
    alerts = alerts_of(script)
    assert len(alerts) == 2
    for alert in alerts:
        validator("alert.v1").validate(msgspec.to_builtins(alert))


def test_the_event_schema_takes_unknown_fields_and_refuses_wrong_ones():
    event = {"session_id": "s", "type": "turn", "role": "user", "ts": "2026-11-16T10:00:00Z", "mood": "calm"}
    assert validator("event.v1").is_valid(event)
    assert not validator("event.v1").is_valid(event | {"seq": -1})
    assert not validator("event.v1").is_valid(event | {"type": "thought"})
