"""What an expert computes between its matmuls, and its derivative, in FP32.

`z` is the gate and the up projection, or the one tensor of an activation without a gate.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tileweave_plan.moe import Activation

_STEEPNESS, _CUBIC = math.sqrt(8 / math.pi), 0.044715  # Of GELU's tanh form, as a sigmoid.


def gate_and_up(outputs: Tensor, activation: Activation) -> tuple[Tensor, ...]:
    """Views of a tensor whose second axis is the first matmul's outputs."""
    if activation.interleaved:
        return outputs[:, ::2], outputs[:, 1::2]
    return outputs.chunk(activation.arity, 1)


def joined(z: Sequence[Tensor], activation: Activation) -> Tensor:
    """What `gate_and_up` would cut into these."""
    return torch.stack([*z], 2 if activation.interleaved else 1).flatten(1)


def activate(z: Sequence[Tensor], activation: Activation) -> Tensor:
    gate, *ups = (part.float().contiguous() for part in z)
    value, _ = _gate(gate, activation, wants_slope=False)
    for up in ups:
        value = value * _up(up, activation)[0]
    return value


def activation_grad(da: Tensor, z: Sequence[Tensor], activation: Activation) -> list[Tensor]:
    """The gradient of each of `z`."""
    gate, *ups = (part.float().contiguous() for part in z)
    value, slope = _gate(gate, activation, wants_slope=True)
    for up in ups:
        factor, up_slope = _up(up, activation)
        return [da * factor * slope, da * value * up_slope]
    return [da * slope]


def _gate(raw: Tensor, activation: Activation, wants_slope: bool) -> tuple[Tensor, Tensor | float]:
    limit, after = activation.limit, activation.limit_after
    gate = raw if limit is None or after else raw.clamp(max=limit)
    capped, cap_slope = _capped(gate, activation.gate_cap)
    inner = gate if activation.gated else capped
    if activation.function.startswith("relu"):  # Minus infinity times a share of zero is NaN.
        capped = capped.clamp(min=0)
    share = _share(inner, activation)
    value, slope = capped * share, cap_slope
    if wants_slope:
        rise = (
            0 if activation.function == "relu" else capped * _share_slope(inner, share, activation)
        )
        total = share * cap_slope + rise if activation.gated else (share + rise) * cap_slope
        slope = total if limit is None else total.masked_fill((value if after else raw) > limit, 0)
    return value.clamp(max=limit) if after else value, slope


def _up(raw: Tensor, activation: Activation) -> tuple[Tensor, Tensor | float]:
    limit, offset = activation.limit, activation.offset
    up, slope = _capped(raw if limit is None else raw.clamp(-limit, limit), activation.up_cap)
    return up + offset if offset else up, slope if limit is None else slope * (raw.abs() <= limit)


def _capped(values: Tensor, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """And the slope."""
    if cap is None:
        return values, 1.0
    tanh = (values / cap).tanh()
    return cap * tanh, 1 - tanh * tanh


def _share(gate: Tensor, activation: Activation) -> Tensor:
    match activation.function:
        case "silu":
            return (activation.alpha * gate).sigmoid()
        case "gelu":
            return torch.special.ndtr(gate)
        case "gelu_tanh":
            return (_STEEPNESS * gate * (1 + _CUBIC * gate * gate)).sigmoid()
        case "relu":
            return (gate > 0).float()
    return gate.relu()


def _share_slope(gate: Tensor, share: Tensor, activation: Activation) -> Tensor | float:
    match activation.function:
        case "silu":
            return activation.alpha * share * (1 - share)
        case "gelu":
            return (-0.5 * gate * gate).exp() / math.sqrt(2 * math.pi)
        case "gelu_tanh":
            return _STEEPNESS * (1 + 3 * _CUBIC * gate * gate) * share * (1 - share)
    return gate > 0
