"""The backend for NVIDIA GPUs. Triton itself is imported when a kernel is first needed."""

import os
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec

import torch

from tileweave_kernels.mhc_interface import MhcKernels
from tileweave_kernels.moe_interface import MoeKernels


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU. It must be set before Triton is imported."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend:
    name = "triton"

    def unavailable(self, device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "Triton is not installed; run `pip install triton`"
        if device.type == "cpu" and interpreting():
            return None
        if device.type != "cuda":
            return (
                f"the tensors are on {device}; move them to a CUDA device, or set "
                "TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
            )
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
            return "the kernels need an NVIDIA GPU of the Ampere generation or newer"
        return None

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.triton.moe.launch").TritonMoe()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.triton.mhc.launch").TritonMhc()
