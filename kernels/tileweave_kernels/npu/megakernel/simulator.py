"""Runs launches over CPU tensors in PTO-ISA's simulator or its cost model, to check the kernels."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common.status import RECORD_SIZE
from tileweave_kernels.npu.megakernel import build
from tileweave_kernels.npu.megakernel.launches import Launch, describe_failure


class Cycles(NamedTuple):
    """Modelled, for one task on one core that has the memory to itself."""

    task: int
    busiest_pipe: int
    all_pipes: int


def new_failure_record() -> Tensor:
    return torch.zeros(RECORD_SIZE, dtype=torch.int64, device="cpu")


def simulate(launches: Sequence[Launch], ended: Callable[[int], object] = int) -> None:
    """Runs all ranks at once, and calls `ended` with each rank the moment that its launch ends.

    Raises if a wait times out, or if no flag orders two accesses of a core.
    """
    addresses = (ctypes.c_uint64 * len(launches))(*(launch.address for launch in launches))
    callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)(ended)
    faults = build.load("simulator").tileweave_simulate(addresses, len(launches), callback)
    if failures := [launch.failure.tolist()[1:] for launch in launches if launch.failure[0]]:
        raise describe_failure(min(failures, key=lambda details: details[2]))
    if faults:
        raise RuntimeError(f"the Ascend kernel failed: {faults.decode()}")


def model(launch: Launch, position: int) -> Cycles:
    """Takes one task through PTO's A2/A3 code, and raises if one of its checks fails."""
    cycles = (ctypes.c_int64 * len(Cycles._fields))()
    if problem := build.load("cost_model").tileweave_model(launch.address, position, cycles):
        raise RuntimeError(f"an A2 or A3 would refuse task {position}: {problem.decode()}")
    return Cycles(*cycles)
