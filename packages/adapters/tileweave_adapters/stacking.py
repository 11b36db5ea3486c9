"""Shows one parameter per expert as one [L, ...] tensor, without a copy.

The experts keep the parameters that their framework gave them, so optimizer state and checkpoints
are laid out as with the stock layer. A stacked view exists whenever the parameters are evenly
spaced in one storage. Flat buffers space them so, and `pack` does for optimizers that have none.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave_adapters.report import warn_once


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


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def check_unchanged(tensors: Sequence[Tensor], versions: list[int]) -> None:
    """Autograd's own check, which sees neither behind a stack nor through a saved-tensor hook."""
    if versions_of(tensors) != versions:
        raise RuntimeError(
            "an expert's weight or input, which the backward needs, has been modified by an "
            "inplace operation since the forward; run the backward before changing it"
        )


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, advice: str, *weights: Tensor) -> Tensor:
        ctx.weights, ctx.versions = weights, versions_of(weights)
        if (stacked := view(weights)) is not None:
            return stacked
        reason = "a MoE layer's experts are not evenly spaced in memory"
        warn_once(reason, f"each forward copies them. {advice}")
        return torch.stack(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_unchanged(ctx.weights, ctx.versions)
        return None, *grad.unbind()
