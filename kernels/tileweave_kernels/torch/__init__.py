"""The backend that runs anywhere: each task is a few PyTorch calls."""

import torch

from tileweave_kernels.common.backend import lazily


class TorchBackend:
    name = "torch"
    moe = lazily("torch.moe:TorchMoe")
    mhc = lazily("torch.mhc.launch:TorchMhc")

    def unavailable(self, device: torch.device) -> str | None:
        return "meta tensors hold no data" if device.type == "meta" else None
