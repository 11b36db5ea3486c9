"""What an expert computes between its matmuls, and its derivative. `A` is an `Activation`."""

from typing import NamedTuple

import triton
import triton.language as tl

from tileweave_kernels.triton.device import fast_sigmoid


class Terms(NamedTuple):
    """What the value and the derivative have in common."""

    raw_gate: tl.tensor
    raw_up: tl.tensor
    gate: tl.tensor
    up: tl.tensor
    sigmoid: tl.tensor
    gated: tl.tensor


@triton.jit
def terms_of(raw_gate: tl.tensor, raw_up: tl.tensor, A: tl.constexpr) -> tuple:
    gate, up = raw_gate, raw_up
    if A.limit is not None:
        gate = tl.minimum(gate, A.limit, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -A.limit, A.limit, propagate_nan=tl.PropagateNan.ALL)
    sigmoid = fast_sigmoid(gate)
    return Terms(raw_gate, raw_up, gate, up, sigmoid, gate * sigmoid)


@triton.jit
def activate(terms: tl.tuple) -> tl.tensor:
    return terms.gated * terms.up


@triton.jit
def activation_grad(da: tl.tensor, terms: tl.tuple, A: tl.constexpr) -> tuple:
    """The gradients of the gate and of the up projection."""
    dgate = da * terms.up * (terms.sigmoid + terms.gated * (1 - terms.sigmoid))
    dup = da * terms.gated
    if A.limit is not None:
        dgate = tl.where(terms.gate == terms.raw_gate, dgate, 0.0)
        dup = tl.where(terms.up == terms.raw_up, dup, 0.0)
    return dgate, dup
