"""Saving and restoring objects as JSON plus arrays, derived from their dataclass fields.

Only classes that derive from `Record` can be restored, so stored data never chooses code to run.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ulna.registry import Registry

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array = np.ndarray[Any, np.dtype[Any]]


class Record:
    """A dataclass that can be saved. Its name and its fields' names are part of the stored format.

    Every method that `dataclass` generates adds to a start, so the records of a compiled model ask for no more than
    `__init__`. They are never changed all the same.
    """

    classes: ClassVar[Registry[str, type[Record]]] = Registry()

    def __init_subclass__(cls) -> None:
        Record.classes.add(cls, cls.__name__)

    def stored_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _field_names(type(self))}  # type: ignore[arg-type]

    @classmethod
    def from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


class Choice(Record, enum.Enum):
    """An enumeration that can be saved. Members are stored by name."""

    def stored_fields(self) -> dict[str, Any]:
        return {"name": self.name}

    @classmethod
    def from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        return cls[fields["name"]]

    def __repr__(self) -> str:
        return self.name.lower()


def as_dtype(name: DTypeLike) -> np.dtype[Any]:
    """Like `np.dtype`, and knows "bfloat16", whose library is too slow to import for every model."""
    if isinstance(name, str) and name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def encode(item: Any, arrays: list[Array]) -> Any:
    """Turn item into JSON data. Arrays are appended to `arrays` and named by their position."""
    match item:
        case Record():
            fields = {name: encode(value, arrays) for name, value in item.stored_fields().items()}
            return {"@": type(item).__name__} | fields
        case np.generic():
            return encode(item.item(), arrays)
        case float() if not math.isfinite(item):
            return {"@": "float", "value": repr(item)}
        case None | bool() | int() | float() | str():
            return item
        case tuple() | list():
            return [encode(member, arrays) for member in item]
        case dict():
            return {"@": "dict", "items": encode(list(item.items()), arrays)}
        case np.dtype():
            return {"@": "dtype", "name": item.name}
        case bytes():
            return {"@": "bytes", "array": encode(np.frombuffer(item, np.uint8), arrays)}
        case np.ndarray():
            arrays.append(item)
            return {"@": "array", "index": len(arrays) - 1}
    raise TypeError(f"a {type(item).__name__} cannot be stored")


def decode(data: Any, arrays: Sequence[Array]) -> Any:
    """The inverse of `encode`, with tuples for lists. The records' modules must be imported already."""
    if isinstance(data, list):
        return tuple([decode(member, arrays) for member in data])
    if not isinstance(data, dict):
        return data
    fields = {name: decode(value, arrays) for name, value in data.items() if name != "@"}
    match data["@"]:
        case "float":
            return float(fields["value"])
        case "dict":
            return dict(fields["items"])
        case "dtype":
            return as_dtype(fields["name"])
        case "bytes":
            return fields["array"].tobytes()
        case "array":
            return arrays[fields["index"]]
    return Record.classes[data["@"]].from_stored_fields(fields)


def transform(item: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of item in which `change` has replaced each instance of `kind`, through tuples and records.

    A record with a stored form of its own, such as a graph, is not entered.
    """
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, tuple):
        members = tuple([transform(member, kind, change) for member in item])
        return item if all(new is old for new, old in zip(members, item, strict=True)) else members
    if isinstance(item, Record) and type(item).stored_fields is Record.stored_fields:
        old = item.stored_fields()
        new = {name: transform(value, kind, change) for name, value in old.items()}
        return item if all(new[name] is old[name] for name in old) else type(item)(**new)
    return item


def instances(item: Any, kind: type) -> Iterator[Any]:
    """Each instance of `kind` that `transform` would visit, the least deep first."""
    pending = [item]
    for member in pending:
        if type(member) is int or member is None:  # Most are, and a graph asks this of every node.
            continue
        if isinstance(member, kind):
            yield member
        elif isinstance(member, tuple):
            pending += member
        elif isinstance(member, Record) and type(member).stored_fields is Record.stored_fields:
            pending += member.stored_fields().values()
