"""Passes a frozen dataclass to a kernel as one `tl.constexpr` argument."""

import hashlib
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import triton.language as tl

from tileweave_kernels.triton import interpreting


@cache
def as_constants(config: Any) -> Any:
    return config if interpreting() else _Constants(config)


class _Constants:
    """The compiler needs every field to be a `tl.constexpr`. There is one instance for each value,
    so a launch hashes it by identity; Triton's disk cache goes by its `repr`."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self._name = hashlib.sha256(repr(config).encode()).hexdigest()[:24]
        derived = [name for name, kind in vars(type(config)).items() if isinstance(kind, property)]
        for name in (*(field.name for field in fields(config)), *derived):
            setattr(self, name, _constant(getattr(config, name)))

    def __repr__(self) -> str:
        return self._name


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return tl.tuple([_constant(item) for item in value])
    nested: bool = is_dataclass(value)
    return tl.constexpr(as_constants(value) if nested else value)
