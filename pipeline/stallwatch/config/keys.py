"""Finds unknown keys in the config and suggests what was meant, and reads fixed words in any letter case."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from msgspec import inspect

from stallwatch.errors import ConfigError


def check_keys(settings: dict[str, Any], model: type, source: str) -> None:
    if not settings:
        return
    root = inspect.type_info(model)
    for path, key, siblings in _unknown_keys(settings, root, ""):
        from difflib import get_close_matches

        nearby = get_close_matches(key.lower().replace("-", "_"), siblings, n=1)
        elsewhere = [known for known in _all_keys(root, "") if known.endswith(f".{key}")]
        if nearby or elsewhere:
            hint = f"did you mean `{elsewhere[0] if len(elsewhere) == 1 or not nearby else path + nearby[0]}`?"
        else:
            hint = f"the keys here are {', '.join(siblings)}"
        raise ConfigError(f"{source}: unknown key `{path}{key}`; {hint}")


def respell_choices(settings: dict[str, Any], model: type) -> Any:
    """The settings with each choice among fixed words, such as `p1` or `Webhook`, spelt as the model has it."""
    return _respelt(settings, inspect.type_info(model)) if settings else settings


def _respelt(value: Any, shape: inspect.Type) -> Any:
    if isinstance(shape, inspect.Metadata):
        return _respelt(value, shape.type)
    if isinstance(shape, inspect.UnionType):
        return reduce(_respelt, shape.types, value)
    if isinstance(shape, inspect.LiteralType):
        return _choice(value, shape.values)
    if isinstance(shape, inspect.CollectionType) and isinstance(value, list):
        return [_respelt(item, shape.item_type) for item in value]
    if isinstance(shape, inspect.DictType) and isinstance(value, dict):
        return {_respelt(key, shape.key_type): _respelt(item, shape.value_type) for key, item in value.items()}
    if isinstance(shape, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in shape.fields}
        if shape.tag_field:
            if _choice(value.get(shape.tag_field), [shape.tag]) != shape.tag:
                return value
            value = {**value, shape.tag_field: shape.tag}
        return {key: _respelt(item, fields[key]) if key in fields else item for key, item in value.items()}
    return value


def _choice(value: Any, choices: Iterable[Any]) -> Any:
    return next((choice for choice in choices if str(choice).lower() == str(value).lower()), value)


def _unknown_keys(value: Any, shape: inspect.Type, path: str) -> Iterator[tuple[str, str, list[str]]]:
    if isinstance(shape, inspect.Metadata):
        yield from _unknown_keys(value, shape.type, path)
    elif isinstance(shape, inspect.UnionType):
        for option in shape.types:
            yield from _unknown_keys(value, option, path)
    elif isinstance(shape, inspect.CollectionType) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _unknown_keys(item, shape.item_type, f"{path[:-1]}[{index}].")
    elif isinstance(shape, inspect.DictType) and isinstance(value, dict):
        for key, item in value.items():
            yield from _unknown_keys(item, shape.value_type, f"{path}{key}.")
    elif isinstance(shape, inspect.StructType) and isinstance(value, dict):
        yield from _unknown_fields(value, shape, path)


def _unknown_fields(
    table: dict[str, Any], shape: inspect.StructType, path: str
) -> Iterator[tuple[str, str, list[str]]]:
    if shape.tag_field and table.get(shape.tag_field) != shape.tag:
        return  # Another member of a tagged union.
    fields = {field.encode_name: field.type for field in shape.fields}
    for key, item in table.items():
        if key in fields:
            yield from _unknown_keys(item, fields[key], f"{path}{key}.")
        elif key != shape.tag_field:
            yield path, key, list(fields)


def _all_keys(shape: inspect.Type, path: str) -> Iterator[str]:
    if isinstance(shape, inspect.StructType):
        for field in shape.fields:
            yield path + field.encode_name
            yield from _all_keys(field.type, f"{path}{field.encode_name}.")
