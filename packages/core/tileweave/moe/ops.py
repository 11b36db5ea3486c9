"""One rank's two passes, as functions and as the `torch.library` operators that tracers see."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.moe.call import MoeOptions
from tileweave_kernels.moe_interface import Experts, Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.status import raise_deferred
from tileweave_plan import token_bucket
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec


def program_for(x: Tensor, top_k: int, experts: Experts, options: MoeOptions) -> MoeProgram:
    """The backend's cached plans for the bucket that x falls in."""
    num_experts, hidden_size, width = experts.down.shape
    spec = _spec(token_bucket(x.shape[0]), hidden_size, width, num_experts, top_k, x.dtype)
    kernels = select_backend(options.backend, x.device).moe
    return kernels.program(spec, x.device, cast(Launch, options.launch))


@lru_cache(PLANS_KEPT)
def _spec(
    num_tokens: int, hidden_size: int, width: int, num_experts: int, top_k: int, dtype: torch.dtype
) -> MoeSpec:
    name = str(dtype).removeprefix("torch.")
    return MoeSpec(num_tokens, hidden_size, width, num_experts, top_k, name)


def _z_shape(topk_ids: Tensor, experts: Experts, keep_z: bool) -> tuple[int, int]:
    return topk_ids.numel() if keep_z else 0, 2 * experts.down.shape[2]


def run_forward(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Sequence[Tensor],
    main_grads: Sequence[Tensor],
    keep_z: bool,
    layout: str,
    swiglu_limit: float | None,
    backend: str,
    launch: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, z and the routing table. `main_grads` is only handed on to the backward."""
    raise_deferred()
    views = Experts.from_tensors(experts, layout)
    options = MoeOptions(layout, swiglu_limit, backend, launch)
    program = program_for(x, topk_ids.shape[1], views, options)
    routing = program.route(topk_ids.contiguous())
    weights = topk_weights.float().contiguous()
    inputs = MoeInputs(x.contiguous(), weights, routing, views, swiglu_limit)
    z = x.new_empty(_z_shape(topk_ids, views, keep_z))
    return program.forward(inputs, z if keep_z else None), z, routing


def run_backward(
    dy: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    z: Tensor,
    routing: Tensor,
    experts: Sequence[Tensor],
    expert_grads: Sequence[Tensor],
    accumulate: bool,
    layout: str,
    swiglu_limit: float | None,
    backend: str,
    launch: str,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and `topk_weights`, and fills `expert_grads` if there are any."""
    raise_deferred()
    views = Experts.from_tensors(experts, layout)
    options = MoeOptions(layout, swiglu_limit, backend, launch)
    program = program_for(x, topk_weights.shape[1], views, options)
    weights = topk_weights.float().contiguous()
    inputs = MoeInputs(x.contiguous(), weights, routing, views, swiglu_limit)
    weight_grads = None
    if expert_grads:
        weight_grads = WeightGrads(Experts.from_tensors(expert_grads, layout), accumulate)
    dx, dweights = program.backward(inputs, z, dy.contiguous(), weight_grads)
    return dx, dweights.to(topk_weights.dtype)


moe_forward = torch.library.custom_op("tileweave::moe_forward", run_forward, mutates_args=())
moe_backward = torch.library.custom_op(
    "tileweave::moe_backward", run_backward, mutates_args=("expert_grads",)
)


@moe_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, topk_ids, _, experts, _, keep_z, *option_values = arguments
    options = MoeOptions(*option_values)
    views = Experts.from_tensors(experts, options.layout)
    kernels = select_backend(options.backend, x.device).moe
    routing_size = kernels.routing_size(topk_ids.numel(), views.down.shape[0])
    z = x.new_empty(_z_shape(topk_ids, views, keep_z))
    return x.new_empty(x.shape), z, x.new_empty(routing_size, dtype=torch.int32)


@moe_backward.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, topk_weights: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), topk_weights.new_empty(topk_weights.shape)
