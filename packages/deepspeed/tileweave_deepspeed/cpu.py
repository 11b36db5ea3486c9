"""Running DeepSpeed on a CPU over gloo, for tests and small trials."""

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.moe import mappings
from torch import Tensor

_stock_gather_tokens = mappings._gather_tokens


def enable() -> None:
    """Call it before `deepspeed.init_distributed`. It changes nothing on an accelerator."""
    if get_accelerator().device_name() == "cpu":
        # DeepSpeed would compile its shared-memory collectives, which takes minutes.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        mappings._gather_tokens = _gather_flat_tokens
        # DeepSpeed asks for FP16 instructions, but torch computes in FP16 on any CPU.
        get_accelerator().is_fp16_supported = lambda: True


def _gather_flat_tokens(tokens: Tensor, dim: int = 0) -> Tensor:
    """The stock MoE layer gathers a 3-D tensor into a flat one, which gloo refuses."""
    shares = _stock_gather_tokens(tokens.flatten()).view(-1, *tokens.shape)
    return shares.flatten(0, 1) if dim == 0 else torch.cat(shares.unbind(), dim)
