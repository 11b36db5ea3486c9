"""Which dtypes a device really has, and FP32 that is FP32."""

import os

import torch

from tileweave_recipes.machine.widening import is_emulated


def use_ieee_fp32() -> None:
    """Turns TF32 off here and in child processes. NVIDIA's containers turn it on."""
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def training_dtype(device: torch.device) -> torch.dtype:
    """What a user would train in, and what the targets are set for."""
    return torch.float32 if is_emulated(torch.bfloat16, device) else torch.bfloat16


def peer_dtypes(
    dtype: torch.dtype, device: torch.device, memory_bound: bool = False
) -> dict[str, torch.dtype]:
    """Each dtype in which a peer may be at its fastest, by the suffix of its name in a report.

    Emulated BF16 still halves the bytes, so it can win where memory is the bound.
    """
    if is_emulated(dtype, device):
        return {"": dtype, " (FP32)": torch.float32}
    if memory_bound and dtype == training_dtype(device) == torch.float32:
        return {"": dtype, " (BF16)": torch.bfloat16}
    return {"": dtype}


def coarser(*dtypes: torch.dtype) -> torch.dtype:
    """The one whose tolerance holds where a result has passed through all of them."""
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
