"""Starts kernels: once through Triton's front end, which inspects every argument, then directly."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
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
_FUSED = {"enable_fp_fusion": True}
"""Multiply-adds are always fused: Triton's default is due to change, and results with it."""


class Launcher:
    """Repeats the launch for which `through_triton` returned `compiled`."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self._run = compiled, compiled.run
        self._fixed = (compiled.function, compiled.packed_metadata, None, None, None)

    def start(self, num_programs: int, stream: int, arguments: Iterable[Any]) -> None:
        """An address may stand in for a tensor in device memory."""
        self._run(num_programs, 1, 1, stream, *self._fixed, *arguments)


_launchers: dict[Hashable, Launcher] = {}
_held: ContextVar[list[Callable[[], None]] | None] = ContextVar("held", default=None)


def through_triton(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> Any:
    """Launches through the front end, and returns the compiled kernel."""
    hash_callees_first(kernel)
    return kernel[grid](*arguments, **_FUSED, **options)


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


@contextmanager
def back_to_back(before: Callable[[], object] | None = None) -> Iterator[None]:
    """Inside, `launch` only compiles and loads. All kernels start at the end, after `before`, so
    nothing that can block lies between them. torch's own operators inside run ahead of them."""
    held: list[Callable[[], None]] = []
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
    if before:
        before()
    for start in held:
        start()


def launch(kernel: Any, num_programs: int, key: Hashable, *arguments: Any, **options: int) -> None:
    """`key` must tell apart all launches that differ in device, in a compile-time argument or in
    an option, or in the `signature` of a tensor. Integers must be marked `do_not_specialize`."""
    if (held := _held.get()) is not None:
        if (id(kernel), key) not in _launchers and not (_INTERPRETED or compiling_only()):
            hash_callees_first(kernel)
            compiled = kernel.run(*arguments, grid=None, warmup=True, **_FUSED, **options)
            _launchers[id(kernel), key] = Launcher(compiled)
        held.append(partial(launch, kernel, num_programs, key, *arguments, **options))
    elif (stream := direct_stream()) is None:
        through_triton(kernel, (num_programs,), *arguments, **options)
    elif (launcher := _launchers.get((id(kernel), key))) is None:
        compiled = through_triton(kernel, (num_programs,), *arguments, **options)
        _launchers[id(kernel), key] = Launcher(compiled)
    else:
        launcher.start(num_programs, stream, arguments)
