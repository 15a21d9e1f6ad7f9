"""Named tuples to JSON values and back. Loading checks every value, so damage is found when a file is read."""

from collections.abc import Mapping
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
# Every stored float is a time or a duration, and a sum of a few must still be a date.
LARGEST = {int: 1 << 64, float: 1 << 34}


def dump(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    items = [dump(item) if isinstance(item, tuple) else item for item in value]
    return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items


def load(kind: type[T], data: Any) -> T:
    """ValueError says what does not fit. Unknown keys are passed over; missing ones take their default."""
    return cast(T, _load(kind, data, "the file"))


def _load(kind: Any, data: Any, key: str) -> Any:
    if type(data) is kind or (kind is float and type(data) is int):
        if kind in LARGEST and not abs(data) < LARGEST[kind]:  # NaN is not less than anything
            raise ValueError(f"'{key}' is out of range: {str(data)[:40]}")
        return data
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # only ever `X | None`
        return None if data is None else _load(arguments[0], data, key)
    if origin is tuple and isinstance(data, list):
        kinds = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        if len(kinds) == len(data):
            return tuple(_load(part, item, key) for part, item in zip(kinds, data, strict=True))
    if origin in (dict, Mapping) and isinstance(data, dict):
        return {name: _load(arguments[1], item, key) for name, item in data.items()}
    if hasattr(kind, "_fields") and isinstance(data, dict):
        if missing := set(kind._fields) - set(data) - set(kind._field_defaults):
            raise ValueError(f"'{min(missing)}' is missing")
        fields = kind.__annotations__.items()
        return kind(**{name: _load(part, data[name], name) for name, part in fields if name in data})
    if origin is None and issubclass(kind, Enum):
        return kind(data)
    raise ValueError(f"'{key}' is of the wrong type: {str(data)[:40]!r}")
