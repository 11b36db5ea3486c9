"""How a call's rows reach their experts and come back. On one rank they have no way to go."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tileweave.backends import is_built_in, select_backend
from tileweave.machinery import check_memory, dense
from tileweave.moe.checks import MoeOptions
from tileweave_kernels.moe_interface import Experts, Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.moe_program import Program
from tileweave_kernels.sorted_rows import SortedRows
from tileweave_kernels.status import raise_deferred
from tileweave_plan import token_bucket
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import Activation, MoeSpec


class Operands(NamedTuple):
    """What both passes read."""

    x: Tensor
    """[T, H], contiguous"""
    weights: Tensor
    """[T, K] FP32, contiguous"""
    experts: Experts
    options: MoeOptions

    @classmethod
    def of(
        cls, x: Tensor, weights: Tensor, experts: Sequence[Tensor], options: MoeOptions
    ) -> "Operands":
        for stack in experts:
            check_memory(stack, "the experts' weights")
        views = Experts.from_tensors(experts, options.layout)
        names = options.names
        return cls(dense(x, names.x), dense(weights, names.weights).float(), views, options)

    def spec(self, num_tokens: int) -> MoeSpec:
        sizes = (token_bucket(num_tokens), self.experts.down.shape, self.weights.shape[1])
        return _spec(*sizes, self.x.dtype, self.options.activation)

    def program(self) -> MoeProgram:
        """The backend's cached plans for the bucket that x falls in."""
        device, launch = self.x.device, cast(Launch, self.options.launch)
        kernels = select_backend(self.options.backend, device).moe
        return kernels.program(self.spec(self.x.shape[0]), device, launch)

    def own(self, program: MoeProgram) -> Program | None:
        """`program`, if it offers more than a `MoeProgram` must."""
        return (
            program if isinstance(program, Program) and is_built_in(self.options.backend) else None
        )

    def route(self, program: MoeProgram, topk_ids: Tensor) -> Tensor:
        if self.options.rows == "routed":
            return program.route(topk_ids)
        rows = SortedRows(topk_ids, len(self.x), self.options.rows == "reversed", self.x.device)
        return own.route_sorted(rows) if (own := self.own(program)) else program.route(rows.ids())

    def routed(self, routing: Tensor) -> MoeInputs:
        return MoeInputs(self.x, self.weights, routing, self.experts, self.options.activation.limit)

    def new_z(self, num_rows: int) -> Tensor:
        return self.x.new_empty((num_rows, 2 * self.experts.down.shape[2]))


@lru_cache(PLANS_KEPT)
def _spec(
    num_tokens: int, down: torch.Size, top_k: int, dtype: torch.dtype, activation: Activation
) -> MoeSpec:
    (num_experts, hidden_size, width), name = down, str(dtype).removeprefix("torch.")
    return MoeSpec(num_tokens, hidden_size, width, num_experts, top_k, name, activation)


class Exchange:
    """One call's two passes. This one is a single rank's; the others move rows between ranks."""

    def turn(self) -> AbstractContextManager[Any]:
        """Around all that a pass does, so that other ranks learn of an error."""
        return nullcontext()

    def forward(
        self, operands: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Returns y and what the backward needs, which is only there if `keep`."""
        program = operands.program()
        routing = operands.route(program, topk_ids)
        z = operands.new_z(operands.weights.numel() if keep else 0)
        return program.forward(operands.routed(routing), z if keep else None), (z, routing)

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of the routing weights, and fills `grads`."""
        z, routing = saved
        return operands.program().backward(operands.routed(routing), z, dy, grads)


ONE_RANK = Exchange()


def run_forward(
    exchange: Exchange,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    experts: Sequence[Tensor],
    keep: bool,
    options: MoeOptions,
) -> tuple[Tensor, Sequence[Tensor]]:
    raise_deferred()
    operands = Operands.of(x, topk_weights, experts, options)
    return exchange.forward(operands, dense(topk_ids, options.names.routes), keep)


def run_backward(
    exchange: Exchange,
    dy: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    saved: Sequence[Tensor],
    experts: Sequence[Tensor],
    expert_grads: Sequence[Tensor],
    accumulate: bool,
    options: MoeOptions,
) -> tuple[Tensor, Tensor]:
    raise_deferred()
    operands, grads = Operands.of(x, topk_weights, experts, options), None
    if expert_grads:
        for grad in expert_grads if accumulate else ():
            check_memory(grad, "main_grads")
        grads = WeightGrads(Experts.from_tensors(expert_grads, options.layout), accumulate)
    saved = [tensor.contiguous() for tensor in saved]
    dx, dweights = exchange.backward(operands, saved, dense(dy, "the gradient of y"), grads)
    return dx, dweights.to(topk_weights.dtype)
