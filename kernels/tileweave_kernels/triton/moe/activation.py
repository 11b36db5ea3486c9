"""What an expert computes between its matmuls, and its derivative. `A` is an `Activation`.

Without a gate, z takes the gate's place, and what is computed for the up projection is dropped.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tileweave_kernels.triton.device import fast_sigmoid

_TO_ERF, _PEAK = tl.constexpr(math.sqrt(0.5)), tl.constexpr(1 / math.sqrt(2 * math.pi))
_STEEPNESS, _CUBIC = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715)
"""Of GELU's tanh form, as a sigmoid."""


class Terms(NamedTuple):
    """What the value and the derivative have in common."""

    raw_gate: tl.tensor
    raw_up: tl.tensor
    gate: tl.tensor
    up: tl.tensor
    capped_gate: tl.tensor
    capped_up: tl.tensor
    share: tl.tensor
    gated: tl.tensor


@triton.jit
def terms_of(raw_gate: tl.tensor, raw_up: tl.tensor, A: tl.constexpr) -> tuple:
    gate, up = raw_gate, raw_up
    if A.limit is not None:
        if not A.limit_after:
            gate = tl.minimum(gate, A.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -A.limit, A.limit, propagate_nan=tl.PropagateNan.ALL)
    capped = _cap(gate, A.gate_cap)
    share = _share(gate if A.gated else capped, A)
    if A.function == "relu" or A.function == "relu2":  # Minus infinity times zero is NaN.
        capped = tl.maximum(capped, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return Terms(raw_gate, raw_up, gate, up, capped, _cap(up, A.up_cap), share, capped * share)


@triton.jit
def activate(terms: tl.tuple, A: tl.constexpr) -> tl.tensor:
    return _times_up(_limited(terms, A), terms, A)


@triton.jit
def activation_grad(da: tl.tensor, terms: tl.tuple, A: tl.constexpr) -> tuple:
    """The gradients of the gate and of the up projection."""
    dgate = _times_up(da, terms, A)
    if A.gated:
        dgate *= _through_cap(terms.share, terms.capped_gate, A.gate_cap) + _rise(terms, A)
    else:
        dgate *= _through_cap(terms.share + _rise(terms, A), terms.capped_gate, A.gate_cap)
    dup = _through_cap(da * _limited(terms, A), terms.capped_up, A.up_cap)
    if A.limit is not None:
        passed = terms.gated <= A.limit if A.limit_after else terms.gate == terms.raw_gate
        dgate = tl.where(passed, dgate, 0.0)
        dup = tl.where(terms.up == terms.raw_up, dup, 0.0)
    return dgate, dup


@triton.jit
def _limited(terms: tl.tuple, A: tl.constexpr) -> tl.tensor:
    gated = terms.gated
    if A.limit_after:
        gated = tl.minimum(gated, A.limit, propagate_nan=tl.PropagateNan.ALL)
    return gated


@triton.jit
def _times_up(values: tl.tensor, terms: tl.tuple, A: tl.constexpr) -> tl.tensor:
    if A.gated:
        values *= terms.capped_up + A.offset if A.offset != 0 else terms.capped_up
    return values


@triton.jit
def _share(gate: tl.tensor, A: tl.constexpr) -> tl.tensor:
    if A.function == "silu":
        return fast_sigmoid(gate if A.alpha == 1 else gate * A.alpha)
    elif A.function == "gelu":
        return 0.5 + 0.5 * tl.erf(gate * _TO_ERF)
    elif A.function == "gelu_tanh":
        return fast_sigmoid(gate * (_STEEPNESS + _STEEPNESS * _CUBIC * gate * gate))
    elif A.function == "relu":
        return tl.where(gate > 0, 1.0, 0.0)
    else:
        return tl.where(gate > 0, gate, 0.0)


@triton.jit
def _rise(terms: tl.tuple, A: tl.constexpr) -> tl.tensor:
    """The capped gate times the share's slope."""
    gate = terms.gate if A.gated else terms.capped_gate
    logistic = terms.gated * (1 - terms.share)
    if A.function == "silu":
        return logistic if A.alpha == 1 else logistic * A.alpha
    elif A.function == "gelu":
        return terms.capped_gate * _PEAK * tl.exp(-0.5 * gate * gate)
    elif A.function == "gelu_tanh":
        return logistic * (_STEEPNESS + 3 * _STEEPNESS * _CUBIC * gate * gate)
    elif A.function == "relu":
        return tl.zeros_like(gate)
    else:
        return tl.where(gate > 0, terms.capped_gate, 0.0)


@triton.jit
def _cap(values: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    """AT * tanh(values / AT). The series serves where the sigmoid's form cancels."""
    if AT is not None:
        x = values * (1 / AT)
        y = x * x
        series = 1 + y * (-1 / 3 + y * (2 / 15 + y * (-17 / 315 + y * (62 / 2835))))
        values = tl.where(y < 0.09, values * series, fast_sigmoid(x + x) * (2 * AT) - AT)
    return values


@triton.jit
def _through_cap(grad: tl.tensor, capped: tl.tensor, AT: tl.constexpr) -> tl.tensor:
    if AT is not None:
        tanh = capped * (1 / AT)
        grad *= 1 - tanh * tanh
    return grad
