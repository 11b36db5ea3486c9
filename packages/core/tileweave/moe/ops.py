"""One rank's two passes as the `torch.library` operators that tracers see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.backends import fp8_backend, select_backend
from tileweave.moe.checks import MoeOptions
from tileweave.moe.run import ONE_RANK, run_backward, run_forward


@torch.library.custom_op("tileweave::moe_forward", mutates_args=())
def moe_forward(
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
    rows: str = "routed",
    added: str = "",
    activation: str = "swiglu",
    numbers: Sequence[float] | None = None,
    fp8: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, z and the routing table. `main_grads` is only handed on to the backward."""
    options = MoeOptions.from_flat(
        layout, swiglu_limit, backend, launch, rows, added, activation, numbers, fp8
    )
    y, (z, routing) = run_forward(ONE_RANK, x, topk_ids, topk_weights, experts, keep_z, options)
    return y, z, routing


@torch.library.custom_op("tileweave::moe_backward", mutates_args=("expert_grads",))
def moe_backward(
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
    rows: str = "routed",
    added: str = "",
    activation: str = "swiglu",
    numbers: Sequence[float] | None = None,
    fp8: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of x and `topk_weights`, and fills `expert_grads` if there are any."""
    options = MoeOptions.from_flat(
        layout, swiglu_limit, backend, launch, rows, added, activation, numbers, fp8
    )
    stacks = (experts, expert_grads, accumulate)
    return run_backward(ONE_RANK, dy, x, topk_weights, (z, routing), *stacks, options)


@moe_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, _, topk_weights, experts, _, keep_z, *values = arguments
    options = MoeOptions.from_flat(*values)
    num_experts, _, width = options.stacks(experts).down.shape
    backend = fp8_backend(options.backend, x.device) if options.fp8 else options.backend
    kernels = select_backend(backend, x.device).moe
    num_routes = topk_weights.numel()
    routing = x.new_empty(kernels.routing_size(num_routes, num_experts), dtype=torch.int32)
    z = x.new_empty(num_routes if keep_z else 0, options.activation.arity * width)
    return x.new_empty(x.shape), z, routing


@moe_backward.register_fake
def _backward_shapes(dy: Tensor, x: Tensor, topk_weights: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), topk_weights.new_empty(topk_weights.shape)
