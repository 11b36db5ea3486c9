"""The backend that runs anywhere: each task is a few PyTorch calls."""

from functools import cached_property
from importlib import import_module

import torch

from tileweave_kernels.mhc_interface import MhcKernels
from tileweave_kernels.moe_interface import MoeKernels


class TorchBackend:
    name = "torch"

    def unavailable(self, device: torch.device) -> str | None:
        return "meta tensors hold no data" if device.type == "meta" else None

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.torch.moe").TorchMoe()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.torch.mhc").TorchMhc()
