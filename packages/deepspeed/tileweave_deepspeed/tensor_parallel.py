"""Runs routed experts on tokens that every rank of a tensor-parallel group holds."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm
from deepspeed.moe.mappings import drop_tokens, gather_tokens
from deepspeed.utils import groups
from deepspeed.utils.bwc import (
    bwc_tensor_model_parallel_group,
    bwc_tensor_model_parallel_world_size,
)
from torch import Tensor
from torch.nn import functional

RoutedExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes x [T, H], expert ids [T, K] and routing weights [T, K], and returns [T, H]."""


def group_size() -> int:
    return bwc_tensor_model_parallel_world_size(groups.mpu)


def split_tokens(experts: RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For whole experts: each rank routes its share of the tokens, and all get every result."""
    size, num_tokens = group_size(), len(x)
    if size == 1:
        return experts(x, ids, weights)

    def share(rows: Tensor, fill: int) -> Tensor:
        if num_tokens % size:
            rows = functional.pad(rows, (0, 0, 0, -num_tokens % size), value=fill)
        # Flat, because gloo gathers only buffers of equal rank.
        return drop_tokens(rows.flatten()).view(-1, rows.shape[1])

    output = experts(share(x, 0), share(ids, -1), share(weights, 0))
    return gather_tokens(output.flatten()).view(-1, x.shape[1])[:num_tokens]


def sum_shards(experts: RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """For experts split along their width: each rank computes a partial result for every token."""
    return sum_forward(experts(sum_backward(x), ids, sum_backward(weights)))


def sum_forward(tensor: Tensor) -> Tensor:
    """Sums a tensor over the group. Its gradient passes unchanged."""
    return _Map.apply(tensor, _all_reduce, _identity)


def sum_backward(tensor: Tensor) -> Tensor:
    """Passes a tensor unchanged. Its gradient is summed over the group."""
    return _Map.apply(tensor, _identity, _all_reduce)


def scale_gradient(tensor: Tensor, scale: float) -> Tensor:
    return _Map.apply(tensor, _identity, lambda grad: grad * scale)


def _identity(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def _all_reduce(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    comm.all_reduce(total, group=bwc_tensor_model_parallel_group(groups.mpu))
    return total


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.map_gradient = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.map_gradient(grad), None, None
