"""How a call's rows reach their experts and come back. On one rank they have no way to go."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tileweave.backends import fp8_backend, is_built_in, select_backend
from tileweave.machinery import check_memory, dense
from tileweave.moe.checks import MoeOptions
from tileweave_kernels.common.moe import (
    Experts,
    Grads,
    Launch,
    MoeInputs,
    MoeProgram,
    Sealed,
    Stacks,
    WeightGrads,
)
from tileweave_kernels.common.moe_executable import Program
from tileweave_kernels.common.sorted_rows import SortedRows
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.torch.moe import TorchMoe
from tileweave_plan import token_bucket
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import Activation, Addition, MoeSpec


class Operands(NamedTuple):
    """What both passes read."""

    x: Tensor
    """[T, H], contiguous"""
    weights: Tensor
    """[T, K] FP32, contiguous"""
    experts: Stacks
    options: MoeOptions

    @classmethod
    def of(
        cls, x: Tensor, weights: Tensor, experts: Sequence[Tensor], options: MoeOptions
    ) -> "Operands":
        for stack in experts:
            check_memory(stack, "the experts' weights")
        if options.fp8:
            options = options._replace(backend=fp8_backend(options.backend, x.device))
        names, stacks = options.names, options.stacks(experts)
        operands = cls(dense(x, names.x), dense(weights, names.weights).float(), stacks, options)
        if not is_built_in(options.backend) and not (spec := operands.spec(1)).is_plain:
            kernels = select_backend(options.backend, x.device).moe
            if not isinstance(kernels, TorchMoe):
                raise ValueError(_refusal(options.backend, spec))
        return operands

    def spec(self, num_tokens: int) -> MoeSpec:
        experts, options = self.experts, self.options
        sizes = (token_bucket(num_tokens), experts.down.shape, self.weights.shape[1])
        additions = [
            Addition(f"bias{n}" in experts, 0 if a is None else a.shape[1], scale)
            for n, scale in enumerate(options.scales if options.added else (), 1)
            for a in [experts.get(f"lora_a{n}")]
        ]
        return _spec(*sizes, self.x.dtype, options.fp8, options.activation, *additions)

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
        experts, limit = self.for_backend(self.experts), self.options.activation.limit
        return MoeInputs(self.x, self.weights, routing, experts, limit)

    def for_backend(self, stacks: Stacks) -> Any:
        """A plug-in knows only `Experts`."""
        if is_built_in(self.options.backend):
            return stacks
        if (spec := self.spec(1)).is_plain:
            return Experts(stacks.parts("w1"), stacks.down)
        return Sealed(stacks, spec, _refusal(self.options.backend, spec))

    def new_z(self, num_rows: int) -> Tensor:
        width = self.options.activation.arity * self.experts.down.shape[2]
        return self.x.new_empty((num_rows, width))


@lru_cache(PLANS_KEPT)
def _spec(
    num_tokens: int,
    down: torch.Size,
    top_k: int,
    dtype: torch.dtype,
    fp8: str | None,
    *computed: Any,
) -> MoeSpec:
    (num_experts, hidden_size, width), name = down, str(dtype).removeprefix("torch.")
    return replace(
        MoeSpec(num_tokens, hidden_size, width, num_experts, top_k, name, *computed), fp8=fp8
    )


def _refusal(backend: str, spec: MoeSpec) -> str:
    needs = {
        f"activation={spec.activation}": spec.activation != Activation(limit=spec.activation.limit),
        "gate_up_bias": spec.gate_up.bias,
        "down_bias": spec.down.bias,
        "lora": spec.gate_up.rank or spec.down.rank,
    }
    return (
        f"backend={backend!r} is a plug-in whose own kernels compute SwiGLU, and this call has "
        f"{' and '.join(filter(needs.get, needs))}; use backend='auto'"
    )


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
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of the routing weights, and fills `grads`."""
        z, routing = saved
        into = grads and WeightGrads(operands.for_backend(grads.into), grads.accumulate)
        return operands.program().backward(operands.routed(routing), z, dy, into)


ONE_RANK = Exchange()


def new_grads(experts: Sequence[Tensor], trained: Sequence[bool]) -> list[Tensor]:
    """None at all, or one for each: an empty tensor where none is wanted."""
    pairs = zip(experts, trained, strict=True) if any(trained) else ()
    return [torch.empty_like(tensor) if wanted else tensor.new_empty(0) for tensor, wanted in pairs]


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
    if expert_grads and (into := options.stacks(expert_grads)):
        for grad in expert_grads if accumulate else ():
            check_memory(grad, "main_grads")
        grads = Grads(into, accumulate)
    saved = [tensor.contiguous() for tensor in saved]
    dx, dweights = exchange.backward(operands, saved, dense(dy, "the gradient of y"), grads)
    return dx, dweights if topk_weights.dtype == dweights.dtype else dweights.to(topk_weights.dtype)
