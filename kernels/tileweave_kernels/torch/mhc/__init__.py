"""The mHC boundary's steps as plain PyTorch calls."""

from tileweave_kernels.torch.mhc.launch import StepFunction, TorchMhc

__all__ = ["StepFunction", "TorchMhc"]
