"""All of a MoE call that lies outside an `ascend910b` plan: the routes and their weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave_kernels.common.moe import (
    Grads,
    Launch,
    MoeInputs,
    MoeProgram,
    Stacks,
    WeightGrads,
)
from tileweave_kernels.common.workspace import allocate
from tileweave_kernels.npu.moe.matmuls import State
from tileweave_kernels.npu.moe.routing import Routes, Traffic, find_routes
from tileweave_kernels.torch.moe.movement import sum_routes
from tileweave_kernels.torch.moe.routing import check_ids
from tileweave_plan import Direction, Plan, token_bucket
from tileweave_plan.ascend import AscendMoe, plan_ascend_moe
from tileweave_plan.moe import MoeSpec


class AscendKernels(ABC):
    """`MoeKernels` whose plans move rows between ranks themselves, so they take no transport."""

    @abstractmethod
    def fit(self, spec: AscendMoe, device: torch.device) -> AscendMoe:
        """`spec` with this backend's cores and tiles."""

    @abstractmethod
    def run(self, state: State) -> None:
        """Runs `state.plan` up to and including its `terminate`."""

    def routing_size(self, num_routes: int, num_experts: int) -> int:
        return num_routes

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return _OneRank(self, spec)

    def bind(
        self, ids: Tensor, experts: Stacks, most_tokens: int, group: dist.ProcessGroup | None
    ) -> tuple["BoundPlans", Routes]:
        """Finds the plans for a call whose ids are valid. Every rank of `group` takes part."""
        num_tokens = token_bucket(most_tokens)
        (local, hidden, width), ep = experts.down.shape, 1 if group is None else group.size()
        spec = AscendMoe(
            num_tokens, hidden, width, local * ep, ids.shape[1], ep, experts.down.element_size()
        )
        if sum(weight.shape[1] for weight in experts.parts("w1")) == width:
            spec = replace(spec, gated=False)
        routes, traffic = find_routes(ids, local, group)
        return BoundPlans(self, self.fit(spec, ids.device), traffic, group), routes


class Kept(NamedTuple):
    """What the forward leaves for the backward."""

    x_rows: Tensor
    z: Tensor
    a: Tensor
    returned: Tensor
    """The experts' results for this rank's rows, and a row of zeros."""


class RoutedInputs(NamedTuple):
    """What both passes read."""

    weights: Tensor
    """[T, K] FP32"""
    routes: Routes
    experts: Stacks
    shape: MoeSpec


@dataclass(frozen=True)
class BoundPlans:
    """The plans of both passes, and the counts of one call. It holds no tensor."""

    kernels: AscendKernels
    spec: AscendMoe
    traffic: Traffic
    group: dist.ProcessGroup | None

    def forward(
        self, x: Tensor, routed: RoutedInputs, z: Tensor | None = None, z_is_filled: bool = False
    ) -> Kept:
        plan = self._plan("forward")
        buffers = self._buffers(plan, x, ("y_rows",), "y")
        for name in ("x_rows", "z", "a"):
            shape = self._shape(name)
            buffers[name] = z[: shape[0]] if name == "z" and z is not None else x.new_empty(shape)
        buffers["x"] = x.index_select(0, routed.routes.row_token)
        self._run(plan, buffers, routed, None, ("up_proj",) if z_is_filled else ())
        return Kept(buffers["x_rows"], buffers["z"], buffers["a"], buffers["y"])

    def output(self, kept: Kept, routed: RoutedInputs) -> Tensor:
        return sum_routes(kept.returned, routed.routes.route_row, routed.weights)

    def backward(
        self, dy: Tensor, kept: Kept, routed: RoutedInputs, weight_grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of the routing weights."""
        plan, (row_token, route_row, _) = self._plan("backward"), routed.routes
        same_row = route_row[:, :, None] == route_row[:, None, :]
        row_weights = routed.weights.new_empty(len(row_token) + 1)
        row_weights[route_row] = torch.where(same_row, routed.weights[:, None, :], 0).sum(2)
        buffers = self._buffers(plan, dy, ("dy_rows", "da", "dz", "dx_rows"), "dx") | kept._asdict()
        buffers["dy"] = dy.index_select(0, row_token).mul_(row_weights[:-1, None])
        skipped = ("w1_grad", "w2_grad") if weight_grads is None else ()
        self._run(plan, buffers, routed, weight_grads, skipped)
        # Routes that were merged share a row, which already holds the sum of their gradients.
        once = route_row.masked_fill(same_row.tril(-1).any(2), -1)
        wide = dy.float()
        dots = [(wide * kept.returned[rows]).sum(1) for rows in route_row.unbind(1)]
        dweights = torch.stack(dots, 1).masked_fill_(route_row < 0, 0)
        return sum_routes(buffers["dx"], once, None), dweights

    def _plan(self, direction: Direction) -> Plan[AscendMoe]:
        return plan_ascend_moe(self.spec, direction, 0 if self.group is None else self.group.rank())

    def _shape(self, name: str) -> tuple[int, int]:
        return self.traffic.received[-1], self.spec.width(name)

    def _buffers(
        self, plan: Plan[AscendMoe], like: Tensor, transient: tuple[str, ...], returned: str
    ) -> dict[str, Tensor]:
        buffers = allocate(plan, {name: self._shape(name) for name in transient}, like)
        buffers[returned] = like.new_empty((self.traffic.sent[-1] + 1, self.spec.hidden_size))
        buffers[returned][-1] = 0
        return buffers

    def _run(
        self,
        plan: Plan[AscendMoe],
        buffers: dict[str, Tensor],
        routed: RoutedInputs,
        weight_grads: Grads | None,
        skipped: tuple[str, ...],
    ) -> None:
        weights, counts = (routed.experts, routed.shape), routed.routes.expert_counts
        self.kernels.run(
            State(plan, buffers, *weights, self.traffic, counts, self.group, weight_grads, skipped)
        )


@dataclass(frozen=True)
class _OneRank:
    """A `MoeProgram` keeps only z, so its backward first runs the rest of the forward again."""

    kernels: AscendKernels
    spec: MoeSpec

    def route(self, topk_ids: Tensor) -> Tensor:
        """The table is the ids themselves, checked."""
        check_ids(topk_ids, self.spec.num_experts)
        return topk_ids.flatten().to(torch.int32, copy=True)

    def forward(self, inputs: MoeInputs, z: Tensor | None) -> Tensor:
        plans, routed = self._bind(inputs)
        kept = plans.forward(inputs.x, routed, z)
        if z is not None:
            z[len(kept.z) :] = 0
        return plans.output(kept, routed)

    def backward(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        plans, routed = self._bind(inputs)
        kept = plans.forward(inputs.x, routed, z, z_is_filled=True)
        return plans.backward(dy, kept, routed, Grads.of(weight_grads, self.spec))

    def _bind(self, inputs: MoeInputs) -> tuple[BoundPlans, RoutedInputs]:
        ids, experts = inputs.routing.view_as(inputs.weights), Stacks.of(inputs.experts, self.spec)
        plans, routes = self.kernels.bind(ids, experts, len(ids), None)
        return plans, RoutedInputs(inputs.weights, routes, experts, self.spec)
