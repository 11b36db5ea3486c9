"""The `ascend910b` plans: on Ascend devices, through torch_npu and HCCL, or on CPU ranks.

Only `operators`, `megakernel.device` and the `launch` modules import torch_npu.
"""

from importlib import import_module

import torch

from tileweave_kernels.common.backend import lazily


class NpuBackend:
    name = "npu"
    moe = lazily("npu.moe.launch:NpuMoe")
    mhc = lazily("npu.mhc.launch:NpuMhc")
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


class TorchAscendBackend:
    name = "torch-ascend910b"
    moe = lazily("npu.moe.on_cpu:TileByTile")
    mhc = lazily("npu.mhc.on_cpu:AscendMhc")

    def unavailable(self, device: torch.device) -> str | None:
        if device.type == "cpu":
            return None
        return f"it runs the Ascend plans on CPU tensors, and these are on {device}"
