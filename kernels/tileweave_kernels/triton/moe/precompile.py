"""Compiles a MoE layer's kernels ahead of its first call."""

from dataclasses import replace

import torch

from tileweave_kernels.moe_interface import Experts, Launch, MoeInputs, WeightGrads
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.moe.tiling import Tiling
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec


def rehearse(
    spec: MoeSpec,
    tiling: Tiling,
    experts: Experts,
    grads: WeightGrads | None,
    swiglu_limit: float | None = None,
    launch: Launch = "auto",
) -> None:
    """Inside `compile_only`, makes every launch of a step.

    The weights and their gradients are meta tensors with the strides of the real ones.
    """
    spec = replace(spec, num_tokens=token_bucket(1))
    x = experts.down.new_empty((1, spec.hidden_size))
    program = TritonMoeProgram(spec, tiling, x.device, launch)
    for id_dtype in (torch.int32, torch.int64):
        routing = program.route(x.new_empty((1, spec.top_k), dtype=id_dtype))
    weights = x.new_empty((1, spec.top_k), dtype=torch.float32)
    inputs = MoeInputs(x, weights, routing, experts, swiglu_limit)
    z = x.new_empty((spec.top_k, 2 * spec.intermediate_size))
    program.forward(inputs, z)
    program.backward(inputs, z, x, grads)


def meta_experts(spec: MoeSpec, dtype: torch.dtype) -> Experts:
    """Contiguous weights in the "EOI" layout."""
    stack, hidden, width = spec.num_experts, spec.hidden_size, spec.intermediate_size
    gate_up = torch.empty((stack, 2 * width, hidden), dtype=dtype, device="meta")
    return Experts((gate_up,), gate_up.new_empty((stack, hidden, width)))
