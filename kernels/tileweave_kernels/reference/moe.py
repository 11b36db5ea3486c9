"""The routed expert FFN, one expert at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave_plan.moe.activation import Activation

_FUNCTIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda values: F.relu(values).square(),
}
_SHARES: dict[str, Any] = {
    "gelu": torch.special.ndtr,
    "gelu_tanh": lambda g: (1 + ((2 / torch.pi) ** 0.5 * (g + 0.044715 * g**3)).tanh()) / 2,
    "relu": lambda g: g > 0,
    "relu2": F.relu,
}


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    return activation_reference(torch.cat([gate, up], -1), Activation(limit=limit))


def activation_reference(z: Tensor, activation: Activation) -> Tensor:
    """Of the first matmul's outputs, which are the last axis."""

    def cap(values: Tensor, at: float | None) -> Tensor:
        return values if at is None else at * (values / at).tanh()

    function, limit, alpha = activation.function, activation.limit, activation.alpha
    gate, *ups = (
        (z[..., ::2], z[..., 1::2]) if activation.interleaved else z.chunk(activation.arity, -1)
    )
    if limit is not None and not activation.limit_after:
        gate = gate.clamp(max=limit)
    capped = cap(gate, activation.gate_cap)
    inner = gate if activation.gated else capped
    if alpha == 1 and inner is capped:
        a = _FUNCTIONS[function](inner)
    else:
        a = capped * _SHARES.get(function, torch.sigmoid)(alpha * inner)
    if activation.limit_after:
        a = a.clamp(max=limit)
    for up in ups:
        up = cap(up if limit is None else up.clamp(-limit, limit), activation.up_cap)
        a = a * (up + activation.offset if activation.offset else up)
    return a


def moe_reference(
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
    lora: Sequence[Any] | None = None,
) -> Tensor:
    """What `tileweave.mega_moe` computes when one rank holds every expert."""
    stacks = stacks_of(gate_up_weight, down_weight, layout)
    activation, factors = (
        Activation(activation) if isinstance(activation, str) else activation,
        lora or (None, None),
    )
    tokens = x.reshape(-1, x.shape[-1])
    ids = topk_ids.reshape(-1, topk_ids.shape[-1])
    weights = topk_weights.reshape(ids.shape)
    y = torch.zeros_like(tokens, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, (*first, down) in enumerate(zip(*stacks, strict=True)):
        token, slot = torch.where(ids == expert)
        z = _linear(tokens[token], first, expert, gate_up_bias, factors[0])
        out = _linear(activation_reference(z, activation), [down], expert, down_bias, factors[1])
        y = y.index_add(0, token, out.to(y.dtype) * weights[token, slot, None].to(y.dtype))
    return y.to(x.dtype).reshape(x.shape)


def stacks_of(gate_up: Tensor | Sequence[Tensor], down: Tensor, layout: str) -> list[Tensor]:
    """As [expert, output, input]."""
    stacks = [gate_up, down] if isinstance(gate_up, Tensor) else [*gate_up, down]
    return stacks if layout == "EOI" else [stack.mT for stack in stacks]


def _linear(
    rows: Tensor, matrices: Sequence[Tensor], expert: int, bias: Tensor | None, lora: Any
) -> Tensor:
    out = torch.cat([rows @ matrix.T for matrix in matrices], 1)
    if lora is not None:
        a, b, scale = lora
        out = out + scale * (rows @ a[expert].T) @ b[expert].T
    return out if bias is None else out + bias[expert]
