"""What an expert computes between its matmuls, and its derivative, in FP32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave_plan.moe import Activation


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate, up = _clamped(gate, up, activation)
    return F.silu(gate) * up


def activation_grad(
    da: Tensor, gate: Tensor, up: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    """The gradients of the gate and of the up projection."""
    kept_gate, kept_up = _clamped(gate, up, activation)
    dgate = torch.ops.aten.silu_backward(da, kept_gate) * kept_up
    dup = da * F.silu(kept_gate)
    if activation.limit is None:
        return dgate, dup
    return dgate.masked_fill(gate != kept_gate, 0), dup.masked_fill(up != kept_up, 0)


def _clamped(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    gate, up, limit = gate.float().contiguous(), up.float().contiguous(), activation.limit
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))
