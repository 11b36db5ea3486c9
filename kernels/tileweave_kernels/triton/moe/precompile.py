"""Compiles a MoE layer's kernels ahead of its first call."""

from dataclasses import replace

import torch

from tileweave_kernels.common.link import Link, Place, window_fields
from tileweave_kernels.common.moe import Experts, Launch, MoeInputs, WeightGrads
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.tile_table import Tiling
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec


def rehearse(
    spec: MoeSpec,
    tiling: Tiling,
    experts: Experts,
    grads: WeightGrads | None,
    launch: Launch = "auto",
    place: Place | None = None,
) -> None:
    """Inside `compile_only`, makes every launch of a step. The kernels serve every rank.

    The weights and their gradients are meta tensors with the strides of the real ones.
    """
    spec = replace(spec, num_tokens=token_bucket(1))
    x = experts.down.new_empty((1, spec.hidden_size))
    program, link = TritonMoeProgram(spec, tiling, x.device, launch, place), None
    if place:
        pulls, addresses = place.transport == "pull", x.new_empty(1, dtype=torch.int64)
        fields = window_fields(spec, place.num_ranks, pulls, spec.num_tokens, place.num_rows)
        window = {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in fields.items()}
        waiting = (1.0, lambda *_: None, x.new_empty(1, dtype=torch.int32))
        link = Link([window] * place.num_ranks, addresses, *waiting, place.num_rows)
    for id_dtype in (torch.int32, torch.int64):
        ids = x.new_empty((1, spec.top_k), dtype=id_dtype)
        routing, *tables = program.connect(link, ids, None) if link else [program.route(ids)]
    link = link and link._replace(tables=tables)
    inputs = MoeInputs(x, ids.float(), routing, experts, spec.activation.limit)
    z = x.new_empty((spec.top_k, spec.z_width))
    program.forward(inputs, z, link)
    program.backward(inputs, z, x, grads, link)
