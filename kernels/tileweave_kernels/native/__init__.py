"""The backend for CPUs: C++ workers on torch's threads, compiled once for each machine."""

from importlib import import_module

import torch

from tileweave_kernels.common.backend import lazily


class NativeBackend:
    name = "native"
    moe = lazily("native.moe.launch:NativeMoe")
    mhc = lazily("native.mhc.launch:NativeMhc")

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it runs on CPU tensors, and these are on {device}"
        return import_module("tileweave_kernels.native.build").load()
