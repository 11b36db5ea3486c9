"""The `npu` backend's single launch on CPU tensors: its own host code, over PTO-ISA's simulator."""

import ctypes
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tileweave_kernels.npu.megakernel import build
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.moe import moe_reference
from tileweave_plan.ascend.device_table import KINDS
from tileweave_testing import npu_double

SINGLE_LAUNCH = {"backend": "npu", "launch": "megakernel"}


@contextmanager
def simulated_npu(cube_cores=2, poison=True):
    """Yields the list of launches. With `poison`, whatever is allocated starts as NaN."""
    was_poisoned, load, launches = torch.are_deterministic_algorithms_enabled(), build.load, []
    with npu_double.npu_on_cpu():
        from tileweave_kernels.npu.megakernel import device

        def noted_start(launch, start=device.start):
            launches.append(launch)
            start(launch)

        # `torch.use_deterministic_algorithms` would import the compiler.
        torch._C._set_deterministic_algorithms(poison)
        try:
            with (
                patch.object(npu_double, "CUBE_CORES", cube_cores),
                patch.object(build, "load", lambda name: load(name.replace("device", "simulator"))),
                patch.object(device, "start", noted_start),
            ):
                yield launches
        finally:
            torch._C._set_deterministic_algorithms(was_poisoned)


def check_clamped(case, results, share_of=dict):
    """Rounding z to BF16 flips the clamp's mask, so plain PyTorch's error sets the bound."""
    plain = share_of(case.run(moe_reference))
    for name, expected in share_of(case.reference()).items():
        bound = 1.5 * relative_error(plain[name], expected)
        assert relative_error(results[name], expected) <= bound, name


@contextmanager
def delayed(seed=0, held=None):
    """With a seed, cores go in a random order and sit out turns. A task of the op that is `held`
    starts only when no other core can go on."""
    delay = build.load("simulator").tileweave_delay
    delay(ctypes.c_uint64(seed), ctypes.c_int64(KINDS.index(held) if held else -1))
    try:
        yield
    finally:
        delay(ctypes.c_uint64(0), ctypes.c_int64(-1))


@contextmanager
def without_line(file, number):
    """Takes the flag or barrier on that line out of the kernels."""
    remove = build.load("simulator").tileweave_remove_line
    remove(f"/{file}".encode(), number)
    try:
        yield
    finally:
        remove(None, 0)
