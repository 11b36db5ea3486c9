"""Binds a MoE plan to a call's tensors and starts its kernels."""

from dataclasses import replace
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.moe_interface import Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.status import raise_deferred
from tileweave_kernels.triton.moe.binding import (
    Call,
    named_tensors,
    row_shapes,
    variant_of,
    weight_buffers,
)
from tileweave_kernels.triton.moe.modes import Launches, MegakernelLaunch, StagedLaunches
from tileweave_kernels.triton.moe.routing import (
    build_routing,
    routing_size,
    row_routes,
    rows_per_expert,
)
from tileweave_kernels.triton.moe.stages import (
    GATHERED_FROM,
    Variant,
    fit_tiling,
    split_of,
)
from tileweave_kernels.triton.moe.tiling import Tiling, tiling_for
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import on_device
from tileweave_kernels.workspace import allocate
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe import MoeSpec, SplitMoe, max_blocks, plan_moe

_ROW_BUFFERS = ("x_rows", "x_rows_again", "dy_rows", "y_rows", "dx_rows", "a", "weighted_a", "dz")


class TritonMoeProgram:
    def __init__(self, spec: MoeSpec, tiling: Tiling, device: torch.device, launch: Launch) -> None:
        self.spec, self.device, self.launch = spec, device, launch
        self.tiling = fit_tiling(tiling, spec)
        self.plan = cache(self._plan)
        self._launches = cache(self._prepare)
        self._row_shapes = lru_cache(maxsize=1)(self._shape_rows)

    def route(self, topk_ids: Tensor) -> Tensor:
        with on_device(self.device):
            routing = build_routing(topk_ids, self.spec.num_experts, self.tiling.block_rows)
        self._raise_if_finished()
        return routing

    def forward(self, inputs: MoeInputs, z: Tensor | None) -> Tensor:
        x, weights, routing = inputs[:3]
        y = torch.empty_like(x)
        if x.numel():
            plan = self.plan("forward")
            rows = allocate(plan, self._row_shapes(x.shape[0]), x)
            kept = (y, 0) if z is None else (z, self.tiling.block_rows)
            call = Call(routing, weights, x, *kept, rows.get("x_rows"), rows["y_rows"], y)
            self._run(plan, call, rows, inputs, None)
        return y

    def backward(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        x, weights, routing = inputs[:3]
        dx, dweights = torch.empty_like(x), torch.empty_like(weights)
        if x.numel():
            plan = self.plan("backward", weight_grads is None)
            rows = allocate(plan, self._row_shapes(x.shape[0]), x)
            num_parts = ceil_div(self.spec.intermediate_size, self.tiling.act_grad.columns)
            parts = weights.new_empty((*rows["weighted_a"].shape[:2], num_parts))
            shared = (routing, weights, x, z, 0, rows.get("x_rows_again"), rows["dx_rows"], dx)
            call = Call(*shared, dy, rows.get("dy_rows"), rows["weighted_a"], parts, dweights)
            self._run(plan, call, rows, inputs, weight_grads)
        elif weight_grads is not None and not weight_grads.accumulate:
            for grad in (*weight_grads.into.gate_up, weight_grads.into.down):
                grad.zero_()
        return dx, dweights

    def _plan(self, direction: Direction, frozen: bool = False) -> Plan[SplitMoe]:
        split = split_of(self.tiling)
        if frozen:  # Only w1_grad reads that copy.
            split = replace(split, copies=split.copies - {"x_rows_again"})
        return plan_moe(self.spec, split, direction)

    def _shape_rows(self, num_tokens: int) -> dict[str, tuple[int, ...]]:
        spec, block_rows = self.spec, self.tiling.block_rows
        num_blocks = max_blocks(num_tokens * spec.top_k, spec.num_experts, block_rows)
        return row_shapes(_ROW_BUFFERS, spec, block_rows, num_blocks)

    def _prepare(self, plan: Plan[SplitMoe], variant: Variant) -> Launches:
        launch = getattr(self.tiling, plan.direction) if self.launch == "auto" else self.launch
        kind = StagedLaunches if launch == "staged" else MegakernelLaunch
        return kind(plan, self.tiling, variant, self.device)

    def _run(
        self,
        plan: Plan[SplitMoe],
        call: Call,
        rows: dict[str, Tensor],
        inputs: MoeInputs,
        weight_grads: WeightGrads | None,
    ) -> None:
        buffers = {name: (getattr(call, source),) for name, source in GATHERED_FROM.items()}
        buffers |= {name: (tensor,) for name, tensor in rows.items()}
        with weight_buffers(inputs.experts, weight_grads) as weights, on_device(self.device):
            variant = variant_of(weights, inputs.swiglu_limit, weight_grads)
            launches = self._launches(plan, variant)
            times = launches.run(call, buffers | weights)
        if times is not None:
            tasks = [plan.tasks[index] for index in launches.table.order]
            counts = rows_per_expert(call.routing, self.spec.num_experts)
            tensors = partial(self._tensors, call, rows, counts)
            observe.report(plan, tasks, times, counts, tensors, inputs.experts, weight_grads)
        self._raise_if_finished()

    def _tensors(self, call: Call, rows: dict[str, Tensor], counts: Tensor) -> dict[str, Tensor]:
        """What the tasks have read and written, by the names in the plan."""
        routes = row_routes(call.routing, call.weights.numel(), self.spec.num_experts)
        blocks = (
            rows if call.dweight_parts is None else rows | {"dweight_parts": call.dweight_parts}
        )
        named = named_tensors(call, blocks, counts, self.tiling.block_rows)
        return named | {"row_token": routes // self.spec.top_k}

    def _raise_if_finished(self) -> None:
        """The interpreter has run a kernel by the time its launch returns."""
        if self.device.type == "cpu":
            raise_deferred()


_program = lru_cache(maxsize=PLANS_KEPT)(TritonMoeProgram)


class TritonMoe:
    def routing_size(self, num_routes: int, num_experts: int) -> int:
        return routing_size(num_routes, num_experts)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, launch)
