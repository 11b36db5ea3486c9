"""Carries FP32 mixes inside an activation, where Megatron passes on one tensor only."""

import torch
from torch import Tensor

_PARTS = 3  # Three BF16 values hold all of an FP32 value's 24 bits.


def pack(*hidden: Tensor, mix: Tensor) -> Tensor:
    """Appends `mix` to each token as parts that sum to it. The first carries the gradient."""
    dtype = hidden[0].dtype
    parts, rest = [mix.to(dtype)], mix.detach()
    while len(parts) < _PARTS:
        rest = rest - parts[-1].detach()
        parts.append(rest.to(dtype))
    return torch.cat([*hidden, *parts], dim=-1)


def unpack(packed: Tensor, *widths: int) -> tuple[Tensor, ...]:
    """Undoes `pack`: a view of each of these widths, and then the mix."""
    *hidden, parts = packed.split([*widths, packed.shape[-1] - sum(widths)], dim=-1)
    return *hidden, parts.unflatten(-1, (_PARTS, -1)).float().sum(-2)
