"""Keeps a kernel's key in Triton's disk cache the same in every process.

Triton 3.6 puts a device function's constants into its caller's key only if it has hashed that
function before. The key would then depend on which kernels ran first, and miss what
`tileweave compile` has stored.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from triton.runtime import JITFunction


def hash_callees_first(function: Any, callers: tuple[Any, ...] = ()) -> None:
    if not isinstance(function, JITFunction) or function.hash is not None:
        return
    if not any(function is caller for caller in callers):
        for value in _named_in(function):
            hash_callees_first(value, (*callers, function))
        _ = function.cache_key


def _named_in(function: Any) -> Iterator[Any]:
    """The globals that its source names, and those modules' members that it may name."""
    names = function.fn.__code__.co_names
    for value in map(function.fn.__globals__.get, names):
        yield from map(vars(value).get, names) if isinstance(value, ModuleType) else (value,)
