"""The arithmetic inside MoE tasks. Elementwise work and sums are FP32 whatever the inputs are."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CACHE_LINE = 64


def aligned(rows: Tensor) -> Tensor:
    """`rows`, or a copy where their alignment would depend on the row that they start at.

    An FP32 BLAS on the CPU picks its order of summation by the alignment of its operands.
    """
    if rows.is_cpu and rows.dtype == torch.float32 and rows.stride(0) * 4 % _CACHE_LINE:
        return rows.clone()
    return rows


def project(rows: Tensor, weight: Tensor, out: Tensor, accumulate: bool = False) -> None:
    """rows · weight, written over `out` or added to it, with the same bits wherever they lie."""
    result = aligned(out)
    if accumulate:
        result.addmm_(aligned(rows), weight)
    else:
        torch.mm(aligned(rows), weight, out=result)
    if result is not out:
        out.copy_(result)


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
    """For each token, the FP32 sum over its slots of weights[t, k] * rows[route_row[t, k]]."""
    if rows.dtype == torch.float32:
        return F.embedding_bag(route_row, rows, mode="sum", per_sample_weights=weights)
    total = rows.new_zeros((len(route_row), rows.shape[1]), dtype=torch.float32)
    for slot in range(route_row.shape[1]):
        picked = rows.index_select(0, route_row[:, slot])
        if weights is None:
            total.add_(picked)
        else:
            total.addcmul_(picked, weights[:, slot, None])
    return total


def weight_grad(dout: Tensor, inputs: Tensor, into: Tensor, accumulate: bool) -> None:
    """doutᵀ · inputs, written over `into` or added to it."""
    dout, inputs = aligned(dout), aligned(inputs)
    if not accumulate:
        torch.mm(dout.T, inputs, out=into)
    elif into.dtype == dout.dtype:
        into.addmm_(dout.T, inputs)
    else:
        into.add_(dout.T @ inputs)
