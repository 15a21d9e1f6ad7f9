"""Named tuples and dataclasses to JSON and back. Loading checks every value, so damage is found at once."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")
# Every stored float is a time or a duration, and a sum of a few must still be a date.
LARGEST = {int: 1 << 64, float: 1 << 34}


# Fields whose key in the files is another word.
STORED_AS = {"owners": "families", "spare_parent": "annexes"}


def dump(value: Any) -> Any:
    if names := getattr(value, "__match_args__", None):
        return {STORED_AS.get(name, name): dump(getattr(value, name)) for name in names}
    return [dump(item) for item in value] if isinstance(value, tuple) else value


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
    if hasattr(kind, "__match_args__") and isinstance(data, dict):
        types = {f.name: f.type for f in fields(kind)} if is_dataclass(kind) else kind.__annotations__
        defaults, values = getattr(kind, "_field_defaults", None), {}
        for name in kind.__match_args__:
            if (stored := STORED_AS.get(name, name)) in data:
                values[name] = _load(types[name], data[stored], stored)
            elif name not in (dir(kind) if defaults is None else defaults):
                raise ValueError(f"'{stored}' is missing")
        return kind(**values)
    if origin is None and issubclass(kind, Enum):
        return kind(data)
    raise ValueError(f"'{key}' is of the wrong type: {str(data)[:40]!r}")
