"""The backend for CPUs: C++ workers on torch's threads, compiled once for each machine."""

from functools import cached_property
from importlib import import_module

import torch

from tileweave_kernels.mhc_interface import MhcKernels
from tileweave_kernels.moe_interface import MoeKernels


class NativeBackend:
    name = "native"

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on CPU tensors, and these are on {device}"
        return import_module("tileweave_kernels.native.build").load()

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.native.moe.launch").NativeMoe()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.native.mhc.launch").NativeMhc()
