"""Makes a second derivative an error, where it would otherwise lose terms silently."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def first_order(
    name: str, grads: Sequence[Tensor | None], sources: Iterable[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """`grads`, which were computed from `sources` under `no_grad`, as a backward returns them.

    `once_differentiable` guards only the path through the incoming gradient, so it lets a penalty
    on the gradient of `y.sum()` pass as a constant.
    """
    if not torch.is_grad_enabled():
        return tuple(grads)
    return _Refusal.apply(name, grads, *sources)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, grads: Sequence[Tensor | None], *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ctx.block = name
        return tuple(grads)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cannot differentiate twice through {ctx.block}, which has no second derivative; "
            "detach its gradients, or use plain PyTorch layers for this loss"
        )
