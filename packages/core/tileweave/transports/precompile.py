"""Compiles the push and pull kernels ahead of a group's first call, in one process."""

import torch

from tileweave.transports.buffers import BufferKind, Buffers
from tileweave.transports.choice import exchange_kernels
from tileweave_kernels.ep_interface import Link, Operands, RankSpec
from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe_ep import OneSided


def rehearse_parallel(
    shape: MoeSpec,
    num_ranks: int,
    transport: OneSided,
    experts: Experts,
    grads: WeightGrads | None,
    swiglu_limit: float | None = None,
    rank: int = 0,
) -> None:
    """Inside `compile_only`, makes every launch of a step. The kernels serve every rank.

    `shape` counts one rank's experts. The weights and their gradients are meta tensors with the
    strides of the real ones.
    """
    x = experts.down.new_empty((shape.num_tokens, shape.hidden_size))
    sizes = (shape.hidden_size, shape.num_experts, shape.top_k)
    buffers = Buffers(BufferKind("triton", transport, x.device, x.dtype, *sizes), rank, num_ranks)
    num_rows = shape.num_tokens * shape.top_k
    buffers.reserve(
        shape.num_tokens, num_rows, lambda size: [x.new_empty(size, dtype=torch.uint8)] * num_ranks
    )
    link = Link(buffers.windows, buffers.addresses, 1.0, lambda *_: None)
    kernels = exchange_kernels("triton")
    program = kernels.program(RankSpec(shape, num_ranks, num_rows, transport, rank, x.device))
    weights = x.new_empty((shape.num_tokens, shape.top_k), dtype=torch.float32)
    for id_dtype in (torch.int32, torch.int64):
        tables = program.route(link, weights.to(id_dtype), None)
    inputs = Operands(x, weights, experts, swiglu_limit)
    z = x.new_empty((num_rows, 2 * shape.intermediate_size))
    program.forward(link, inputs, tables, z)
    program.backward(link, inputs, tables, x, z, grads)
