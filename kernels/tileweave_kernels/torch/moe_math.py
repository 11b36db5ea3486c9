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


def _operand(rows: Tensor) -> Tensor:
    """`rows` for a matmul. In 16 bits on the CPU, zero rows fill them up to one of a few counts.

    oneDNN compiles a kernel for each new shape, which takes as long as an expert's matmul.
    """
    if not rows.is_cpu or rows.dtype == torch.float32:
        return _aligned(rows)
    missing = -len(rows) % max(_ROW_STEP, 2 ** len(rows).bit_length() // 32)
    return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """With `out`, autocast leaves the operands alone."""
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))


def product(rows: Tensor, weight: Tensor) -> Tensor:
    return _matmul(_operand(rows), weight)[: len(rows)]


def project(rows: Tensor, weight: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """rows · weight, written over `out` or added to it, with the same bits wherever they lie."""
    rows = _operand(rows)
    if accumulate:
        result = _operand(out).addmm_(rows, weight)
    elif len(rows) == len(out):
        result = torch.mm(rows, weight, out=_aligned(out))
    else:
        result = _matmul(rows, weight)
    if result is not out:
        out.copy_(result[: len(out)])


def _clamped(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    gate, up = gate.float(), up.float()
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def swiglu(gate: Tensor, up: Tensor, limit: float | None, out: Tensor) -> None:
    gate, up = _clamped(gate, up, limit)
    torch.mul(F.silu(gate), up, out=out)


def swiglu_grad(
    da: Tensor, gate: Tensor, up: Tensor, limit: float | None, dgate: Tensor, dup: Tensor
) -> Tensor:
    """Fills `dgate` and `dup`, and returns the activation in FP32."""
    clamped_gate, clamped_up = _clamped(gate, up, limit)
    silu = F.silu(clamped_gate)
    torch.mul(da, silu, out=dup)
    dgate.copy_(torch.ops.aten.silu_backward(da * clamped_up, clamped_gate))
    if limit is not None:
        dgate.masked_fill_(gate != clamped_gate, 0)
        dup.masked_fill_(up != clamped_up, 0)
    return silu.mul_(clamped_up)


def sum_routes(rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum over its slots of weights[t, k] * rows[route_row[t, k]], in FP32."""
    if rows.dtype == torch.float32:
        return F.embedding_bag(route_row, rows, mode="sum", per_sample_weights=weights)
    result = rows.new_empty((len(route_row), rows.shape[1]))
    # On a CPU, a few tokens at a time keep the FP32 sums in the cache.
    step = max(_SUMS_AT_ONCE // rows.shape[1] if rows.is_cpu else len(route_row), 1)
    for first in range(0, len(route_row), step):
        tokens = slice(first, first + step)
        total = torch.zeros_like(result[tokens], dtype=torch.float32)
        for slot in range(route_row.shape[1]):
            picked = rows.index_select(0, route_row[tokens, slot])
            if weights is None:
                total.add_(picked)
            else:
                total.addcmul_(picked, weights[tokens, slot, None])
        result[tokens] = total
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
