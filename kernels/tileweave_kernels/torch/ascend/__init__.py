"""The torch backend on the `ascend910b` plans: what an Ascend device would run, on CPU ranks."""

from functools import cached_property
from importlib import import_module

import torch

from tileweave_kernels.mhc_interface import MhcKernels
from tileweave_kernels.moe_interface import MoeKernels


class TorchAscendBackend:
    name = "torch-ascend910b"

    def unavailable(self, device: torch.device) -> str | None:
        if device.type == "cpu":
            return None
        return f"it runs the Ascend plans on CPU tensors, and these are on {device}"

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.torch.ascend.tiles").TileByTile()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.torch.ascend.mhc").AscendMhc()
