"""The backend for NVIDIA GPUs. Triton itself is imported when a kernel is first needed."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch

from tileweave_kernels.common.backend import lazily


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU. It must be set before Triton is imported."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


class TritonBackend:
    name = "triton"
    moe = lazily("triton.moe.launch:TritonMoe")
    mhc = lazily("triton.mhc.launch:TritonMhc")

    def unavailable(self, device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "Triton is not installed; run `pip install triton`"
        if device.type == "cpu" and interpreting():
            return None
        if device.type == "meta" and import_module(f"{__name__}.offline").compiling_only():
            return None
        if device.type != "cuda":
            return (
                f"the tensors are on {device}; move them to a CUDA device, or set "
                "TRITON_INTERPRET=1 to run the kernels slowly on the CPU"
            )
        if torch.version.hip is not None or torch.cuda.get_device_capability(device) < (8, 0):
            return "the kernels need an NVIDIA GPU of the Ampere generation or newer"
        return None
