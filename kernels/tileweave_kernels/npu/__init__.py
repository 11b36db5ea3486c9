"""The `ascend910b` plans: on Ascend devices, through torch_npu and HCCL, or on CPU ranks.

Only `operators` and the `launch` modules import torch_npu.
"""

from functools import cached_property
from importlib import import_module

import torch

from tileweave_kernels.mhc_interface import MhcKernels
from tileweave_kernels.moe_interface import MoeKernels


class NpuBackend:
    name = "npu"
    device_type = "npu"
    caveat = (
        "it has not run on Ascend hardware yet; `tileweave doctor --device npu` checks it there"
    )

    def unavailable(self, device: torch.device) -> str | None:
        if device.type != self.device_type:
            return f"it needs tensors on an Ascend device, not {device}, and the 'npu' extra"
        try:
            import_module("torch_npu")
        except (ImportError, OSError) as error:
            return f"torch_npu does not import ({error}); install CANN and the 'npu' extra"
        return None

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.npu.moe.launch").NpuMoe()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.npu.mhc.launch").NpuMhc()


class TorchAscendBackend:
    name = "torch-ascend910b"

    def unavailable(self, device: torch.device) -> str | None:
        if device.type == "cpu":
            return None
        return f"it runs the Ascend plans on CPU tensors, and these are on {device}"

    @cached_property
    def moe(self) -> MoeKernels:
        return import_module("tileweave_kernels.npu.moe.on_cpu").TileByTile()

    @cached_property
    def mhc(self) -> MhcKernels:
        return import_module("tileweave_kernels.npu.mhc.on_cpu").AscendMhc()
