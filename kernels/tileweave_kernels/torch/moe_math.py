"""The arithmetic inside MoE tasks. Elementwise work and sums are FP32 whatever the inputs are."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CACHE_LINE = 64
_ROW_STEP = 16
_SUMS_AT_ONCE = 2**16


def _aligned(rows: Tensor) -> Tensor:
    """`rows`, or a copy where their alignment would depend on the row that they start at.

    An FP32 BLAS on the CPU picks its order of summation by the alignment of its operands.
    """
    if rows.is_cpu and rows.dtype == torch.float32 and rows.stride(0) * 4 % _CACHE_LINE:
        return rows.clone()
    return rows


def padded_count(num_rows: int, dtype: torch.dtype) -> int:
    """The rows that a matmul on the CPU is given: in 16 bits, one of a few counts.

    oneDNN compiles a kernel for each new shape, which takes as long as an expert's matmul.
    """
    step = 1 if dtype == torch.float32 else max(_ROW_STEP, 2 ** num_rows.bit_length() // 32)
    return num_rows + -num_rows % step


def _operand(rows: Tensor) -> Tensor:
    """`rows` for a matmul, filled up with zeros to their padded count."""
    count = rows.shape[0]
    missing = padded_count(count, rows.dtype) - count if rows.is_cpu else 0
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else _aligned(rows)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """With `out`, autocast leaves the operands alone."""
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def product(rows: Tensor, weight: Tensor) -> Tensor:
    return _matmul(_operand(rows), weight)[: rows.shape[0]]


def project(rows: Tensor, weight: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """rows · weight, written over `out` or added to it, with the same bits wherever they lie."""
    rows = _operand(rows)
    if accumulate:
        result = _operand(out).addmm_(rows, weight)
    elif rows.shape[0] == out.shape[0]:
        result = torch.mm(rows, weight, out=_aligned(out))
    else:
        result = _matmul(rows, weight)
    if result is not out:
        out.copy_(result[: len(out)])


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    """FP32 copies. Callers work in place on them, so that a tile stays in the cache."""
    gate, up = gate.to(torch.float32, copy=True), up.to(torch.float32, copy=True)
    return (gate, up) if limit is None else (gate.clamp_(max=limit), up.clamp_(-limit, limit))


def swiglu(gate: Tensor, up: Tensor, limit: float | None, out: Tensor) -> None:
    gate, up = _clamped(gate, up, limit)
    out.copy_(F.silu(gate, inplace=True).mul_(up))


def swiglu_grad(
    da: Tensor,
    gate: Tensor,
    up: Tensor,
    limit: float | None,
    dgate: Tensor,
    dup: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """Fills `dgate` and `dup` for `weights` times `da`, and returns the activation in FP32."""
    clamped_gate, clamped_up = _clamped(gate, up, limit)
    masks = () if limit is None else ((dgate, gate != clamped_gate), (dup, up != clamped_up))
    silu = F.silu(clamped_gate)
    grad = da.clone() if weights is None else da * weights
    torch.ops.aten.silu_backward.grad_input(grad, clamped_gate, grad_input=clamped_gate)
    dgate.copy_(clamped_gate.mul_(clamped_up))
    dup.copy_(grad.mul_(silu))
    for half, clamped in masks:
        half.masked_fill_(clamped, 0)
    return silu.mul_(clamped_up)


def sum_routes(rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum over its slots of weights[t, k] * rows[route_row[t, k]], in FP32."""
    if rows.dtype == torch.float32:
        return F.embedding_bag(route_row, rows, mode="sum", per_sample_weights=weights)
    if rows.is_cpu and weights is None:
        return _sum_in_parts(rows, route_row)
    if rows.is_cpu and weights is not None and rows.dtype == torch.bfloat16:
        # The bag sums in FP32 but takes BF16 weights, so each is given as two that add up to it.
        high = weights.bfloat16()
        parts = torch.cat([high, (weights - high).bfloat16()], 1)
        return F.embedding_bag(route_row.repeat(1, 2), rows, mode="sum", per_sample_weights=parts)
    total = rows.new_zeros((len(route_row), rows.shape[1]), dtype=torch.float32)
    for slot in range(route_row.shape[1]):
        picked = rows.index_select(0, route_row[:, slot])
        if weights is None:
            total.add_(picked)
        else:
            total.addcmul_(picked, weights[:, slot, None])
    return total.to(rows.dtype)


def _sum_in_parts(rows: Tensor, route_row: Tensor) -> Tensor:
    """A few tokens at a time stay in the cache. A bag would round the many ties away from zero."""
    result = rows.new_empty((len(route_row), rows.shape[1]))
    step = max(_SUMS_AT_ONCE // rows.shape[1], 1)
    for routes, out in zip(route_row.split(step), result.split(step), strict=True):
        torch.sum(F.embedding(routes, rows), 1, out=out)
    return result


def weight_grad(dout: Tensor, inputs: Tensor, into: Tensor, accumulate: bool) -> None:
    """doutᵀ · inputs, written over `into` or added to it."""
    dout, inputs = _operand(dout), _operand(inputs)
    if not accumulate:
        torch.mm(dout.T, inputs, out=into)
    elif into.dtype == dout.dtype:
        into.addmm_(dout.T, inputs)
    else:
        into.add_(_matmul(dout.T, inputs))
