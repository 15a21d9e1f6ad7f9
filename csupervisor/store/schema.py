"""Named tuples to JSON values and back. Loading checks every type, so damage is found when a file is read."""

from collections.abc import Mapping
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")


def dump(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    items = [dump(item) if isinstance(item, tuple) else item for item in value]
    return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items


def load(kind: type[T], data: Any) -> T:
    """ValueError says what does not fit. Unknown keys are passed over; missing ones take their default."""
    return cast(T, _load(kind, data))


def _load(kind: Any, data: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # only ever `X | None`
        return None if data is None else _load(arguments[0], data)
    if origin is tuple and isinstance(data, list):
        return tuple(_load(arguments[0], item) for item in data)
    if origin in (dict, Mapping) and isinstance(data, dict):
        return {key: _load(arguments[1], item) for key, item in data.items()}
    if hasattr(kind, "_fields") and isinstance(data, dict):
        if missing := set(kind._fields) - set(data) - set(kind._field_defaults):
            raise ValueError(f"'{min(missing)}' is missing")
        return kind(
            **{key: _load(part, data[key]) for key, part in kind.__annotations__.items() if key in data}
        )
    if origin is None and issubclass(kind, Enum):
        return kind(data)
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    raise ValueError(f"{str(data)[:40]!r} is of the wrong type")
