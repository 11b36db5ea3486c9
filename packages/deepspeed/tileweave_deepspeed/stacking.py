"""Shows one parameter per expert as one [L, ...] tensor, without a copy.

The experts keep the parameters that DeepSpeed gave them, so optimizer state and checkpoints are
laid out as with the stock layer. A stacked view exists whenever the parameters are evenly spaced in
one storage. ZeRO's flat buffers space them so, and `pack` does for optimizers that do not flatten.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def stack(weights: Sequence[Tensor]) -> Tensor:
    """Like `torch.stack`, but a view where the layout allows."""
    return _Stack.apply(*weights)


def pack(weights: Sequence[Tensor]) -> None:
    """Moves the parameters' data into one storage, evenly spaced."""
    if _spacing(weights) is None:
        packed = torch.stack([weight.data for weight in weights])
        for weight, data in zip(weights, packed, strict=True):
            weight.data = data


def _spacing(weights: Sequence[Tensor]) -> int | None:
    first = weights[0]
    start, storage = first.storage_offset(), first.untyped_storage().data_ptr()
    spacing = weights[1].storage_offset() - start if len(weights) > 1 else first.numel()
    is_even = all(
        weight.untyped_storage().data_ptr() == storage
        and weight.storage_offset() == start + index * spacing
        and weight.stride() == first.stride()
        for index, weight in enumerate(weights)
    )
    return int(spacing) if is_even and spacing > 0 else None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        first, spacing = weights[0].detach(), _spacing(weights)
        if spacing is not None:
            return first.as_strided((len(weights), *first.shape), (spacing, *first.stride()))
        warnings.warn(
            "A MoE layer's experts are not evenly spaced in memory, so each forward copies them. "
            "Keep them in one optimizer group (max_group_size=None in split_params_into_different_"
            "moe_groups_for_optimizer), and leave round_robin_gradients off.",
            stacklevel=1,
        )
        return torch.stack(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad.unbind()
