"""Writes the JSON Schemas in this folder from the typed models: `make schemas`."""

import json
from pathlib import Path

import msgspec

from stallwatch.config import Config
from stallwatch.events import Alert, Event

FOLDER = Path(__file__).parent
MODELS = {"event.v1": Event, "alert.v1": Alert, "config": Config}


def schema_text(name: str) -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(MODELS[name])}
    return json.dumps(schema, indent=2, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    for name in MODELS:
        (FOLDER / f"{name}.schema.json").write_text(schema_text(name), encoding="utf-8")
