"""Binds a MoE plan to a call's tensors and starts its kernels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.ep_interface import Link, Place
from tileweave_kernels.moe_interface import Launch, MoeProgram
from tileweave_kernels.moe_program import Pass, Program
from tileweave_kernels.sorted_rows import SortedRows
from tileweave_kernels.status import raise_deferred
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import binding, failures, group, routing, workers
from tileweave_kernels.triton.moe.binding import Buffers, Call
from tileweave_kernels.triton.moe.stages import (
    Megakernel,
    Variant,
    fit_tiling,
    reduce_stage,
    split_of,
    stages_of,
)
from tileweave_kernels.triton.moe.task_table import build_task_table
from tileweave_kernels.triton.moe.tiling import COPIES, Tiling, tiling_for
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import launch, on_device, signature, through_triton
from tileweave_plan import Plan
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe import MoeSpec, max_blocks
from tileweave_plan.moe.graph import Layout
from tileweave_plan.table import launch_order

WORKERS_AN_SM = 4  # Those that do not fit start late, find no ticket and leave.
MAX_POLLS = 2**25
"""A poll takes about half a microsecond, and the longest task a few milliseconds."""


class Queue(NamedTuple):
    """What the megakernel's workers share."""

    tasks: Tensor
    cuts: Tensor
    counters: Tensor
    record: Tensor
    times: Tensor | None


class Launches:
    """A plan's kernels, with all that does not change from call to call worked out once."""

    def __init__(
        self, plan: Plan, tiling: Tiling, variant: Variant, staged: bool, device: torch.device
    ) -> None:
        stages = stages_of(plan, tiling, variant)
        order = launch_order(plan)
        stages.sort(key=lambda stage: order.index(stage.op) if staged else not stage.left)
        self.stages = stages
        self.table = build_task_table(plan, [stage.op for stage in self.stages], staged, device)
        self.staged, self.copies, self.label = staged, tiling.copies, failures.label(plan)
        self.constants = [as_constants(stage) for stage in stages]
        self.whole = as_constants(
            Megakernel((*self.stages,), len(stages), tiling.block_rows, tiling.tma)
        )
        self.num_workers = WORKERS_AN_SM * gpu_of(device).num_sms
        self.options = {
            "num_warps": max(stage.warps for stage in stages if stage.left),
            "num_stages": min(tiling.w1_grad.stages, tiling.w2_grad.stages),
        }

    def run(self, job: Pass, buffers: Buffers) -> Tensor | None:
        """Returns the times of the plan's tasks, if a profiler wants them."""
        call, table, device = binding.call_of(job), self.table, self.table.tasks.device
        binding.hold(table.tasks, table.cuts)
        times = observe.new_times(table.tasks.shape[0], device)
        weights = [tensor for tensors in buffers.values() for tensor in tensors]
        key = (
            device,
            signature(call.routing, call.weights, call.x, call.z, call.dy, times, *weights),
        )
        if self.staged:
            self._start_stages(job, call, buffers, times, key)
        else:
            self._start_megakernel(job, call, buffers, times, key)
        if times is None:
            return None
        order = torch.as_tensor(table.order, device=device)
        return times.new_zeros((len(job.plan.tasks), 4)).index_copy_(0, order, times)

    def _start_stages(
        self, job: Pass, call: Call, buffers: Buffers, times: Tensor | None, key: Hashable
    ) -> None:
        record = failures.FAILED.record(call.x.device)
        for stage, constants, tasks in zip(
            self.stages, self.constants, self.table.by_op, strict=True
        ):
            launch(
                workers.stage_kernel,
                tasks.shape[0],
                (key, constants, self.copies),
                *(call, call.x.shape[0], tasks, record, times),
                *(*binding.operands_of(stage, job, buffers), constants),
                num_warps=stage.warps,
                num_stages=stage.stages,
            )
            times = None if times is None else times[tasks.shape[0] :]

    def _start_megakernel(
        self, job: Pass, call: Call, buffers: Buffers, times: Tensor | None, key: Hashable
    ) -> None:
        plan, link, table, num_tokens = job.plan, job.link, self.table, call.x.shape[0]
        if link is None:
            counters = call.routing.new_zeros(len(plan.events) + 1)
            sides: tuple[object, ...]
            sides, num_rows, patience, constants = (call, None, None), num_tokens, MAX_POLLS, None
        else:
            if plan.direction == "backward":
                group.open_backward(plan, link)
            tables, constants = group.Tables(*link.tables), group.constants_of(plan)
            peers, owner = (
                group.peers_of(link, plan.rank, tables),
                binding.owner_of(job, call, tables.owner),
            )
            sides, counters, key = (owner, call, peers), peers.counters, (key, signature(*tables))
            num_rows, patience = plan.spec.num_rows, group.milliseconds(link.timeout)
        queue = Queue(
            table.tasks, table.cuts, counters, failures.FAILED.record(call.x.device), times
        )
        launch(
            workers.megakernel(len(self.stages)),
            self.num_workers,
            (key, self.whole, constants, *self.options.values()),
            *(*sides, queue, num_tokens, num_rows, plan.rank),
            *(table.tasks.shape[0], table.tail, patience, self.label),
            *(each for stage in self.stages for each in binding.operands_of(stage, job, buffers)),
            *(self.whole, constants),
            **self.options,
        )


class TritonMoeProgram(Program):
    """Its row buffers are stacks of padded blocks."""

    def __init__(
        self,
        spec: MoeSpec,
        tiling: Tiling,
        device: torch.device,
        launch: Launch,
        place: Place | None = None,
    ) -> None:
        # Rows land in whole blocks, which the matmuls then read as they would their own copies.
        self.tiling = fit_tiling(replace(tiling, copies=COPIES) if place else tiling, spec)
        super().__init__(spec, split_of(self.tiling, spec.activation.arity), place)
        self.device, self.launch = device, launch
        self._launches = cache(self._prepare)

    def route(self, topk_ids: Tensor) -> Tensor:
        return self._routed(routing.build_routing, topk_ids)

    def route_sorted(self, rows: SortedRows) -> Tensor:
        return self._routed(routing.routing_of_sorted, rows)

    def _routed[T](self, build: Callable[[T, int, int], Tensor], routes: T) -> Tensor:
        with on_device(self.device):
            table = build(routes, self.spec.num_experts, self.tiling.block_rows)
        if self.device.type == "cpu":  # The interpreter has run a kernel when its launch returns.
            raise_deferred()
        return table

    def connect(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Sequence[Tensor]:
        with on_device(self.device):
            return group.open_forward(self.plan("forward"), link, topk_ids, counts is None)

    def run(self, job: Pass) -> Tensor | None:
        link = job.link
        if link:
            received = ["x_rows"] if job.plan.direction == "forward" else ["x_rows", "dy_rows"]
            shape = self.rows_shape(Layout("rows", 1, 1, self.spec.hidden_size, ""), 0)
            for name in received:
                job.buffers[name] = job.buffers[name][: shape[0] * shape[1]].view(shape)
        with binding.operand_stacks(job) as buffers, on_device(self.device):
            variant = binding.variant_of(buffers, job)
            times = self._launches(job.plan, variant).run(job, buffers)
        if self.device.type == "cpu" and not link:
            raise_deferred()
        return times

    def rows_shape(self, layout: Layout, num_rows: int) -> tuple[int, ...]:
        num_rows, height = self.place.num_rows if self.place else num_rows, self.tiling.block_rows
        num_blocks = max_blocks(num_rows, self.spec.num_experts, height)
        return num_blocks, layout.halves * height, layout.width

    def rows_per_expert(self, job: Pass) -> Tensor:
        table = group.Tables(*job.link.tables).owner if job.link else job.routing
        return routing.rows_per_expert(table, self.spec.num_experts)

    def unpadded(self, job: Pass) -> dict[str, Tensor]:
        named = binding.without_padding(job, self.rows_per_expert(job))
        if job.link:
            return named
        routes = routing.row_routes(job.routing, named["weights"].numel(), self.spec.num_experts)
        return named | {"row_token": routes // self.spec.top_k}

    def _prepare(self, plan: Plan, variant: Variant) -> Launches:
        mode = getattr(self.tiling, plan.direction) if self.launch == "auto" else self.launch
        return Launches(
            plan, self.tiling, variant, mode == "staged" and not self.place, self.device
        )


_program = lru_cache(maxsize=PLANS_KEPT)(TritonMoeProgram)


class TritonMoe:
    counts_on_device = True
    routing_size = staticmethod(routing.routing_size)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, launch)

    def linked_program(self, spec: MoeSpec, device: torch.device, place: Place) -> Program:
        """The tiles follow the tokens that a rank sends, as they do on one rank."""
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, "megakernel", place)

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        (num_tokens, top_k), hidden_size = route_row.shape, rows.shape[1]
        out = rows.new_empty((num_tokens, hidden_size))
        if weights is None:
            weights = rows.new_ones(route_row.shape, dtype=torch.float32)
        call = binding.Call((route_row + 1).int(), weights, rows, rows, 0, None, rows, out)
        stage = reduce_stage(hidden_size, top_k)
        if num_tokens:
            with on_device(rows.device):
                grid = (ceil_div(num_tokens, stage.rows),)
                arguments = (call, num_tokens, as_constants(stage))
                through_triton(workers.reduce_kernel, grid, *arguments, num_warps=stage.warps)
        return out
