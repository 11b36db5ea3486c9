"""Starts a kernel again without Triton inspecting every argument, which small calls would feel."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.offline import compiling_only

_INTERPRETED = interpreting()
_compiled: dict[Hashable, Any] = {}


def signature(*tensors: Tensor | None) -> Hashable:
    """What Triton specialises a kernel on, for tensors that may come from the caller."""
    return tuple([t if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors])


def launch(kernel: Any, num_programs: int, key: Hashable, *arguments: Any, **options: int) -> None:
    """`key` must tell apart all launches that differ in device, in a compile-time argument or in
    an option, or in the `signature` of a tensor. Integers must be marked `do_not_specialize`."""
    if _INTERPRETED or compiling_only():
        kernel[(num_programs,)](*arguments, **options)
    elif (compiled := _compiled.get((id(kernel), key))) is None:
        _compiled[id(kernel), key] = kernel[(num_programs,)](*arguments, **options)
    else:
        compiled[num_programs, 1, 1](*arguments)
