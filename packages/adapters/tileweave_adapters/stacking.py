"""Shows one parameter per expert as one [L, ...] tensor, without a copy.

The experts keep the parameters that their framework gave them, so optimizer state and checkpoints
are laid out as with the stock layer. A stacked view exists whenever the parameters are evenly
spaced in one storage. Flat buffers space them so, and `pack` does for optimizers that have none.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def stack(weights: Sequence[Tensor], advice: str = "") -> Tensor:
    """Like `torch.stack`, but a view where the layout allows. A copy warns, with `advice`."""
    return _Stack.apply(advice, *weights)


def pack(weights: Sequence[Tensor]) -> None:
    """Moves the parameters' data into one storage, evenly spaced."""
    if view(weights) is None:
        packed = torch.stack([weight.data for weight in weights])
        for weight, data in zip(weights, packed, strict=True):
            weight.data = data


def view(weights: Sequence[Tensor]) -> Tensor | None:
    """Their data as a stack, if it lies so."""
    first = weights[0].detach()
    start, storage = first.storage_offset(), first.untyped_storage().data_ptr()
    spacing = weights[1].storage_offset() - start if len(weights) > 1 else first.numel()
    is_even = spacing > 0 and all(
        weight.untyped_storage().data_ptr() == storage
        and weight.storage_offset() == start + index * spacing
        and weight.stride() == first.stride()
        for index, weight in enumerate(weights)
    )
    if not is_even:
        return None
    return first.as_strided((len(weights), *first.shape), (spacing, *first.stride()))


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, advice: str, *weights: Tensor) -> Tensor:
        if (stacked := view(weights)) is not None:
            return stacked
        warnings.warn(
            "A MoE layer's experts are not evenly spaced in memory, so each forward copies them. "
            + advice,
            stacklevel=1,
        )
        return torch.stack(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grad.unbind()
