"""Dataclasses and named tuples to JSON values and back, checked against their annotations."""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_LARGEST_INTEGER = 2**40


def encode(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in fields(value)}
    if hasattr(value, "_asdict"):
        return {name: encode(item) for name, item in value._asdict().items()}
    if isinstance(value, frozenset):
        return sorted(value)
    return [encode(item) for item in value] if isinstance(value, tuple) else value


def decode(kind: Any, value: Any) -> Any:
    """Raises ValueError or TypeError unless `value` is what `encode` makes of a `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return _decode_any(arguments, value)
    if origin is Literal:
        if value in arguments:
            return value
    elif origin in (tuple, frozenset):
        if isinstance(value, list):
            return origin(decode(arguments[0], item) for item in value)
    elif kind in (int, float, bool, str, NoneType):
        if type(value) is kind and (kind is not int or 0 <= value < _LARGEST_INTEGER):
            return value
    elif isinstance(value, dict) and value.keys() <= (hints := get_type_hints(kind)).keys():
        return kind(**{name: decode(hints[name], item) for name, item in value.items()})
    raise ValueError(f"{value!r:.60} is not a valid {getattr(kind, '__name__', kind)}")


def _decode_any(kinds: tuple[Any, ...], value: Any) -> Any:
    for kind in kinds[:-1]:
        try:
            return decode(kind, value)
        except (ValueError, TypeError):
            continue
    return decode(kinds[-1], value)
