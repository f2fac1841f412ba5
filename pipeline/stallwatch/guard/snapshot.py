"""Turns whatever an agent passes around into plain JSON values, detached from the originals."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Set
from enum import Enum
from typing import Any

import xxhash

from stallwatch.events.text import digest_mark
from stallwatch.events.values import as_text, without_surrogates

# An argument may be the root of a whole object graph. What lies past these bounds is left out.
_MAX_DEPTH = 32
_MAX_VALUES = 100_000
_LEFT_OUT = "[truncated]"

# The integers that JSON and MessagePack libraries all take.
_MAX_INT = 2**63 - 1


def snapshot(value: Any) -> Any:
    """Never raises, consumes no iterator, and gives equal values for objects with equal contents."""
    if value is None:
        return None
    return without_surrogates(value) if type(value) is str else _Walk().copy(value)


class _Walk:
    def __init__(self) -> None:
        self._path: list[int] = []
        self._values_left = _MAX_VALUES

    def copy(self, value: Any) -> Any:
        self._values_left -= 1
        kind = type(value)
        if kind is str:
            return without_surrogates(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) <= _MAX_INT else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if id(value) in self._path:
            return "[cycle]"
        if len(self._path) >= _MAX_DEPTH or self._values_left < 0:
            return _LEFT_OUT
        self._path.append(id(value))
        try:
            return self._copy_contents(value)
        except Exception:
            return f"[unreadable {kind.__name__}]"
        finally:
            self._path.pop()

    def _copy_contents(self, value: Any) -> Any:
        if isinstance(value, dict | Mapping):
            return {as_text(self.copy(key)): self.copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self.copy(item) for item in value]
        if isinstance(value, Set):
            return sorted((self.copy(item) for item in value), key=as_text)
        return self.copy(_simpler(value))


def _simpler(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_bytes(bytes(value))
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    for builtin in (int, float):
        if isinstance(value, builtin):
            return builtin(value)
    kind = type(value)
    # Pydantic models and NumPy arrays, without importing either.
    for method in ("model_dump", "tolist"):
        if hasattr(kind, method):
            return getattr(value, method)()
    return _public_fields(value) or str(value)


def _public_fields(value: Any) -> dict[str, Any]:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.repr]
    elif all(getattr(kind, method) is getattr(object, method) for method in ("__repr__", "__str__")):
        # Its text would be an address, which says nothing of its contents.
        names = list(getattr(value, "__dict__", ()))
    else:
        names = list(getattr(kind, "__struct_fields__", ()))
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


def _from_bytes(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"[{len(data)} bytes] {digest_mark(xxhash.xxh3_64_hexdigest(data))}"
