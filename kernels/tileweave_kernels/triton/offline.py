"""Compiles kernels for a named GPU architecture without launching them, and with no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from tileweave_kernels.common.signatures import forget_signatures
from tileweave_kernels.triton import interpreting

SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
"""The bytes of shared memory that one program may use, by compute capability."""


class Gpu(NamedTuple):
    arch: int
    """90 for sm_90."""
    num_sms: int


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


class _Target(NamedTuple):
    """As much of a Triton driver as compiling asks for."""

    arch: int

    def get_current_device(self) -> str:
        return f"sm_{self.arch}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def gpu_of(device: torch.device) -> Gpu:
    """What kernels for `device` are built for. The interpreter follows Hopper's choices."""
    if device.type == "cuda":
        return _installed_gpu(device)
    return Gpu(driver._active.arch if isinstance(driver._active, _Target) else 90, 2)


@cache
def _installed_gpu(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


@contextmanager
def compile_only(arch: int) -> Iterator[list[Any]]:
    """Inside, a launch only compiles its kernel into Triton's cache, so meta tensors will do.

    Yields the list of the kernels compiled, for `describe`. It holds for the whole process.
    """
    if interpreting():
        raise RuntimeError("Triton's interpreter compiles nothing; unset TRITON_INTERPRET")
    kernels: list[Any] = []
    run = JITFunction.run

    def warm_up(function: JITFunction, *args: Any, warmup: bool, **keywords: Any) -> Any:
        kernel = run(function, *args, warmup=True, **keywords)
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    # Reading the public `driver.active` would look for a GPU.
    active, driver._active, JITFunction.run = driver._active, _Target(arch), warm_up
    forget_signatures()
    try:
        yield kernels
    finally:
        driver._active, JITFunction.run = active, run
        forget_signatures()


def compiling_only() -> bool:
    return isinstance(driver._active, _Target)


def describe(kernel: Any) -> Compiled:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    registers, stack = int(usage["REG"]), int(usage["STACK"])
    return Compiled(kernel.name, registers, stack, kernel.metadata.shared, kernel.asm["ptx"])
