"""Starts kernels: once through Triton's front end, which inspects every argument, then directly."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.cache_keys import hash_callees_first
from tileweave_kernels.triton.offline import compiling_only

ALIGNMENT = 16
"""Triton compiles other kernels for a tensor whose address is no multiple of this."""

_INTERPRETED = interpreting()
_ALREADY_THERE = nullcontext()


class Launcher:
    """Repeats the launch for which `through_triton` returned `compiled`."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self._run = compiled, compiled.run
        self._fixed = (compiled.function, compiled.packed_metadata, None, None, None)

    def start(self, num_programs: int, stream: int, arguments: Iterable[Any]) -> None:
        """An address may stand in for a tensor in device memory."""
        self._run(num_programs, 1, 1, stream, *self._fixed, *arguments)


_launchers: dict[Hashable, Launcher] = {}


def through_triton(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> Any:
    """Launches through the front end, and returns the compiled kernel.

    Multiply-adds are always fused: Triton's default is due to change, and results with it.
    """
    hash_callees_first(kernel)
    return kernel[grid](*arguments, enable_fp_fusion=True, **options)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else _ALREADY_THERE


def direct_stream() -> int | None:
    """The current stream, or None if launches must go through Triton's front end: to be
    interpreted, only compiled, or seen by a profiler that hooks them."""
    if _INTERPRETED or compiling_only():
        return None
    for hook in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
        if getattr(hook, "calls", hook):
            return None
    active = driver.active
    return active.get_current_stream(active.get_current_device())


def signature(*tensors: Tensor | None) -> Hashable:
    """What Triton specialises a kernel on, for tensors that may come from the caller, and for any
    view of them at a fixed offset."""
    return tuple([t if t is None else (t.dtype, t.data_ptr() % ALIGNMENT) for t in tensors])


def launch(kernel: Any, num_programs: int, key: Hashable, *arguments: Any, **options: int) -> None:
    """`key` must tell apart all launches that differ in device, in a compile-time argument or in
    an option, or in the `signature` of a tensor. Integers must be marked `do_not_specialize`."""
    if (stream := direct_stream()) is None:
        through_triton(kernel, (num_programs,), *arguments, **options)
    elif (launcher := _launchers.get((id(kernel), key))) is None:
        compiled = through_triton(kernel, (num_programs,), *arguments, **options)
        _launchers[id(kernel), key] = Launcher(compiled)
    else:
        launcher.start(num_programs, stream, arguments)
