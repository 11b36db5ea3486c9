"""The MoE's tasks as plain PyTorch calls."""

from tileweave_kernels.torch.moe.launch import TorchMoe, TorchMoeProgram

__all__ = ["TorchMoe", "TorchMoeProgram"]
