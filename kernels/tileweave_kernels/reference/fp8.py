"""The experts in DeepSeek-V3's blockwise FP8, quantised and rounded where the backends do.

FP8 moves results by several percent, so exact maths cannot judge a kernel. Here every sum is FP64,
and what a backend stores between its matmuls is rounded to the dtype of x.
"""

from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.reference.moe import activation_reference, stacks_of
from tileweave_plan.moe.activation import Activation
from tileweave_plan.moe.spec import FP8_BLOCK

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def quantised(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """In FP64, what E4M3 keeps of a matrix that has a scale for each `rows` x `columns`."""
    height, width = matrix.shape
    padded = torch.nn.functional.pad(matrix.double(), (0, -width % columns, 0, -height % rows))
    blocks = padded.reshape(len(padded) // rows, rows, padded.shape[1] // columns, columns)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    powers = (torch.frexp(_LARGEST / largest).exponent - 1).clamp(max=126)
    factors = torch.where(
        largest.isfinite(), torch.ldexp(torch.ones_like(largest), powers), torch.nan
    )
    kept = (blocks * factors).to(torch.float8_e4m3fn).double() / factors
    return kept.view_as(padded)[:height, :width]


def _by_rows(matrix: Tensor, halves: int = 1) -> Tensor:
    return torch.cat([quantised(half, 1, FP8_BLOCK) for half in matrix.chunk(halves, 1)], 1)


def _by_blocks(matrix: Tensor, halves: int = 1) -> Tensor:
    return torch.cat([quantised(half, FP8_BLOCK, FP8_BLOCK) for half in matrix.chunk(halves)])


def _weight_grad(dout: Tensor, inputs: Tensor) -> Tensor:
    return quantised(dout, FP8_BLOCK, 1).T @ quantised(inputs, FP8_BLOCK, 1)


class _Expert(torch.autograd.Function):
    """One expert's weighted results. Its tensors are FP64."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        x, weights, w1, w2, bias1, bias2 = tensors
        w1, w2 = _by_blocks(w1, activation.halves), _by_blocks(w2)
        z = (_by_rows(x) @ w1.T + bias1).to(dtype).double()
        a = activation_reference(z, activation)
        ctx.activation, ctx.dtype = activation, dtype
        ctx.save_for_backward(x, weights, w1, w2, bias2, z)
        return (_by_rows(a.to(dtype)) @ w2.T + bias2).to(dtype) * weights

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (x, weights, w1, w2, bias2, z), dtype = grads, ctx.saved_tensors, ctx.dtype
        with torch.enable_grad():
            a = activation_reference(z := z.detach().requires_grad_(), ctx.activation)
        da = _by_rows(dy) @ w2
        dz = torch.autograd.grad(a, z, da * weights)[0].to(dtype).double()
        dx = (_by_rows(dz, ctx.activation.halves) @ w1).to(dtype).double()
        dweights = ((da * a).sum(1) + dy @ bias2)[:, None]
        dw1, dw2 = _weight_grad(dz, x), _weight_grad(dy, (a * weights).to(dtype))
        return None, None, dx, dweights, dw1, dw2, dz.sum(0), (dy * weights).sum(0)


def fp8_reference(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_weight: Tensor | tuple[Tensor, Tensor],
    down_weight: Tensor,
    *,
    layout: str = "EOI",
    activation: Activation | str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """What `tileweave.mega_moe` computes with fp8="blockwise" when one rank holds every expert."""
    *gate_up, down = stacks_of(gate_up_weight, down_weight, layout)
    matrices = torch.cat(gate_up, 1), down
    biases = [
        matrix.new_zeros(matrix.shape[:2]) if bias is None else bias
        for matrix, bias in zip(matrices, (gate_up_bias, down_bias), strict=True)
    ]
    activation, tokens = (
        Activation(activation) if isinstance(activation, str) else activation,
        x.flatten(0, -2).double(),
    )
    ids, weights = topk_ids.flatten(0, -2), topk_weights.flatten(0, -2).double()
    y = torch.zeros_like(tokens)
    for expert, own in enumerate(zip(*matrices, *biases, strict=True)):
        token, slot = torch.where(ids == expert)
        tensors = (tokens[token], weights[token, slot, None], *(t.double() for t in own))
        y = y.index_add(0, token, _Expert.apply(activation, x.dtype, *tensors))
    return y.to(x.dtype).reshape(x.shape)
