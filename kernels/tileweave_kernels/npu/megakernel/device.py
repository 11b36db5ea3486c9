"""Starts a launch on an Ascend device. This is all that the single launch asks of torch_npu."""

from collections.abc import Mapping, Sequence
from functools import cache

import torch
import torch_npu
from torch import Tensor

from tileweave_kernels.common.compiled import NotBuiltError
from tileweave_kernels.common.status import RECORD_SIZE, DeferredError, raise_deferred
from tileweave_kernels.npu.megakernel import build
from tileweave_kernels.npu.megakernel.launches import Launch, describe_failure

_ATLAS_A2_AND_A3 = ("Ascend910B", "Ascend910_93")
_PLAIN_FORMATS = (0, 1, 2, 30)
"""NCHW, NHWC, ND and NCDHW, in which a tensor's strides describe its memory."""


def check(lacking: str | None, device: torch.device) -> None:
    """Raises unless the kernels can run. `lacking` is what the call needs and they do not have."""
    name = torch_npu.npu.get_device_name(_index(device))
    if not name.startswith(_ATLAS_A2_AND_A3):
        lacking = f"{name}, only for Atlas A2 and A3"
    if lacking:
        raise ValueError(
            f"launch='megakernel' on backend='npu' is not built for {lacking}; use launch='auto'"
        )
    try:
        build.load("device")
    except (NotBuiltError, OSError) as error:
        raise ValueError(f"launch='megakernel' on backend='npu' cannot run: {error}") from None


def num_blocks(device: torch.device) -> int:
    """A block is a cube core and two vector cores. All of a launch's must run at once."""
    limits = torch_npu.npu.get_device_limit(_index(device))
    return min(limits["cube_core_num"], limits["vector_core_num"] // 2)


def check_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Before a launch is prepared for them."""
    if torch_npu.npu.is_current_stream_capturing():
        raise ValueError("launch='megakernel' cannot be captured in a graph; use launch='auto'")
    for name, tensor in tensors.items():
        is_launched = tensor.device == device
        if is_launched and (found := torch_npu.get_npu_format(tensor)) not in _PLAIN_FORMATS:
            raise ValueError(
                f"{name} has the private NPU format {found}, which launch='megakernel' cannot "
                "read; convert it with torch_npu.npu_format_cast(tensor, 2)"
            )


def failure_record(device: torch.device) -> Tensor:
    """It stays set, and ends the waits of later launches, until the host has raised it."""
    return _failures(device)[0]


def start(launch: Launch) -> None:
    """Queues it on the current stream. A failure raises at a later call or `tileweave.check()`."""
    device, launcher = launch.table.device, build.load("device").tileweave_launch
    with torch_npu.npu.device(_index(device)):
        # Reading the handle waits for torch_npu's own queue to hand over all earlier work.
        stream = torch_npu.npu.current_stream(device).npu_stream
        if problem := launcher(launch.table.num_blocks, stream, launch.address):
            raise RuntimeError(f"the Ascend kernel failed: {problem.decode()}")
    _failures(device)[1].record(device).copy_(launch.failure, non_blocking=True)
    raise_deferred()


@cache
def _failures(device: torch.device) -> tuple[Tensor, DeferredError]:
    with torch.inference_mode(False):
        record = torch.zeros(RECORD_SIZE, dtype=torch.int64, device=device)

    def describe(details: Sequence[int]) -> Exception:
        record.zero_()
        return describe_failure(details)

    return record, DeferredError(describe)


def _index(device: torch.device) -> int:
    return torch_npu.npu.current_device() if device.index is None else device.index
