"""The routed expert FFN, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tileweave_kernels.moe_interface import Experts


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def moe_reference(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_weight: Tensor | tuple[Tensor, Tensor],
    down_weight: Tensor,
    *,
    layout: str = "EOI",
    swiglu_limit: float | None = None,
) -> Tensor:
    """What `tileweave.mega_moe` computes when one rank holds every expert."""
    gate_up = (gate_up_weight,) if isinstance(gate_up_weight, Tensor) else gate_up_weight
    experts = Experts.from_tensors((*gate_up, down_weight), layout)
    tokens = x.reshape(-1, x.shape[-1])
    ids = topk_ids.reshape(-1, topk_ids.shape[-1])
    weights = topk_weights.reshape(ids.shape)
    y = torch.zeros_like(tokens, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert, (gate, up, down) in enumerate(zip(*experts.halves(), experts.down, strict=True)):
        token, slot = torch.where(ids == expert)
        rows = tokens[token]
        out = swiglu(rows @ gate.T, rows @ up.T, swiglu_limit) @ down.T
        y = y.index_add(0, token, out.to(y.dtype) * weights[token, slot, None].to(y.dtype))
    return y.to(x.dtype).reshape(x.shape)
