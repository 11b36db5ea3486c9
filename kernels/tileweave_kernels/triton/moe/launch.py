"""Binds a MoE plan to a call's tensors and starts its kernels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link, Place
from tileweave_kernels.common.moe import Launch, MoeProgram
from tileweave_kernels.common.moe_executable import Pass, Program
from tileweave_kernels.common.sorted_rows import SortedRows
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import binding, failures, group, routing, workers
from tileweave_kernels.triton.moe.binding import Buffers, Call
from tileweave_kernels.triton.moe.fp8 import tiles
from tileweave_kernels.triton.moe.fp8.weights import cast_weights
from tileweave_kernels.triton.moe.stages import (
    Megakernel,
    Variant,
    fit_tiling,
    reduce_stage,
    split_of,
    stages_of,
)
from tileweave_kernels.triton.moe.task_table import build_task_table
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import (
    back_to_back,
    launch,
    on_device,
    signature,
    through_triton,
)
from tileweave_kernels.triton.tile_table import COPIES, Tiling, tiling_for
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec, max_blocks
from tileweave_plan.moe.graph import FP8, ON_EXPERTS, Layout
from tileweave_plan.sizes import ceil_div

WORKERS_AN_SM = 4  # Those that do not fit start late, find no ticket and leave.
MAX_POLLS = 2**25
"""A poll takes about half a microsecond, and the longest task a few milliseconds."""


class Sides(NamedTuple):
    """As `workers` names them."""

    call: Call
    source: Call | None
    peers: group.Peers | None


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
        stages = sorted(stages_of(plan, tiling, variant), key=lambda s: not s.left)
        self.alone = {stage.op: (stage, as_constants(stage)) for stage in stages}
        if staged:
            stages = [stage for stage in stages if plan.spec.transport and not stage.left]
        self.stages = stages
        """The megakernel's."""
        self.table = build_task_table(plan, [*self.alone], [s.op for s in stages], device)
        self.labels = [failures.Label(plan, part.order) for part in self.table.parts]
        self.copies, self.num_sms = tiling.copies, gpu_of(device).num_sms
        tma, hoist = tiling.tma and not staged, tiling.hoist and not any(s.fp8 for s in stages)
        self.whole = as_constants(
            Megakernel((*stages,), len(stages), tiling.block_rows, tma, hoist)
        )
        self.options = {
            "num_warps": max((s.warps for s in stages if staged or s.left), default=0),
            "num_stages": min(tiling.w1_grad.stages, tiling.w2_grad.stages),
        }

    def run(self, job: Pass, buffers: Buffers) -> Tensor | None:
        """Returns the times of the plan's tasks, if a profiler wants them."""
        call, table, device = binding.call_of(job), self.table, self.table.cuts.device
        binding.hold(*table.storages)
        times = observe.new_times(len(table.timed), device)
        weights = [tensor for tensors in buffers.values() for tensor in tensors]
        key = (
            device,
            signature(call.routing, call.weights, call.x, call.z, call.dy, times, *weights),
        )
        if (link := job.link) is None:
            self._start(job, Sides(call, None, None), buffers, times, key)
        else:
            tables = group.Tables(*link.tables)
            peers = group.peers_of(link, job.plan.rank, tables)
            sides = Sides(binding.owner_of(job, call, tables.owner), call, peers)
            # An allocation or a module load can wait for another stream's collective. That may wait
            # for a peer, on which kernels past the barrier hold every multiprocessor.
            with back_to_back(link.before_launch):
                group.open_pass(job.plan, link, peers, call.routing)
                self._start(job, sides, buffers, times, (key, signature(*tables)))
        if times is None:
            return None
        order = torch.as_tensor(table.timed, device=device)
        return times.new_zeros((len(job.plan.tasks) + 1, 4)).index_copy_(0, order, times)[:-1]

    def _start(
        self, job: Pass, sides: Sides, buffers: Buffers, times: Tensor | None, key: Hashable
    ) -> None:
        call = sides.call
        record = failures.FAILED.record(call.x.device)
        num_rows = job.plan.spec.num_rows if job.link else call.x.shape[0]
        for (op, tasks, _), label in zip(self.table.parts, self.labels, strict=True):
            if op is None:
                counters = (
                    sides.peers.counters
                    if sides.peers
                    else call.routing.new_zeros(len(job.plan.events) + 1)
                )
                queue = Queue(tasks, self.table.cuts, counters, record, times)
                self._start_workers(job, sides, queue, num_rows, label.number, buffers, key)
            else:
                stage, constants = self.alone[op]
                launch(
                    workers.stage_kernel,
                    tasks.shape[0],
                    (key, constants, self.copies),
                    *(call, num_rows, tasks, record, times),
                    *(*binding.operands_of(stage, job, buffers), constants),
                    num_warps=stage.warps,
                    num_stages=stage.stages,
                )
            times = None if times is None else times[tasks.shape[0] :]

    def _start_workers(
        self,
        job: Pass,
        sides: Sides,
        queue: Queue,
        num_rows: int,
        label: int,
        buffers: Buffers,
        key: Hashable,
    ) -> None:
        plan, link, num_workers = job.plan, job.link, WORKERS_AN_SM * self.num_sms
        patience, constants = MAX_POLLS, None
        if link is not None:
            patience, constants = group.milliseconds(link.timeout), group.constants_of(plan)
            num_workers = max(self.num_sms - link.spare_sms, 1) if link.spare_sms else num_workers
        launch(
            workers.megakernel(len(self.stages)),
            num_workers,
            (key, self.whole, constants, *self.options.values()),
            *(*sides, queue, sides.call.x.shape[0], num_rows, plan.rank),
            *(queue.tasks.shape[0], self.table.tail, patience, label),
            *(each for stage in self.stages for each in binding.operands_of(stage, job, buffers)),
            *(self.whole, constants),
            **self.options,
        )


class TritonMoeProgram(Program):
    """Its row buffers are stacks of padded blocks."""

    cast_dtype = tiles.DTYPE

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
            return group.connect(self.plan("forward"), topk_ids)

    def run(self, job: Pass) -> Tensor | None:
        link = job.link
        if link:
            received = ["x_rows"] if job.plan.direction == "forward" else ["x_rows", "dy_rows"]
            shape = self.rows_shape(Layout("rows", 1, 1, self.spec.hidden_size, ""), 0)
            for name in received:
                job.buffers[name] = job.buffers[name][: shape[0] * shape[1]].view(shape)
        buffers = binding.operand_stacks(job)
        with on_device(self.device):
            variant = binding.variant_of(buffers, job)
            if self.spec.fp8 and job.plan.ops[0].name not in ON_EXPERTS:
                buffers |= cast_weights(buffers, self.spec, job.plan.direction == "backward")
            times = self._launches(job.plan, variant).run(job, buffers)
        binding.copy_back(job, buffers)
        if self.device.type == "cpu" and not link:
            raise_deferred()
        return times

    def rows_shape(self, layout: Layout, num_rows: int) -> tuple[int, ...]:
        num_rows, height = self.place.num_rows if self.place else num_rows, self.tiling.block_rows
        num_blocks = max_blocks(num_rows, self.spec.num_experts, height)
        if layout.dtype == FP8:
            return num_blocks, tiles.count_tiles(layout.width, layout.halves), *tiles.SHAPE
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

    def is_staged(self, direction: Direction) -> bool:
        """The tile table's choice is for one rank. Only the megakernel overlaps transfers."""
        usual = "megakernel" if self.place else getattr(self.tiling, direction)
        return (usual if self.launch == "auto" else self.launch) == "staged"

    def _prepare(self, plan: Plan, variant: Variant) -> Launches:
        return Launches(plan, self.tiling, variant, self.is_staged(plan.direction), self.device)


_program = lru_cache(maxsize=PLANS_KEPT)(TritonMoeProgram)


class TritonMoe:
    counts_on_device = True
    routing_size = staticmethod(routing.routing_size)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, launch)

    def linked_program(
        self, spec: MoeSpec, device: torch.device, place: Place, launch: Launch
    ) -> Program:
        """The tiles follow the tokens that a rank sends, as they do on one rank."""
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, launch, place)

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
