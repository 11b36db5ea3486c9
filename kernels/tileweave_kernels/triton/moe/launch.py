"""Binds a MoE plan to a call's tensors and starts its kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.ep_interface import Link, Place
from tileweave_kernels.moe_interface import Launch, MoeProgram
from tileweave_kernels.moe_program import Pass, Program
from tileweave_kernels.status import raise_deferred
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import binding, group, parallel_workers, routing
from tileweave_kernels.triton.moe.modes import (
    Launches,
    MegakernelLaunch,
    ParallelLaunch,
    StagedLaunches,
)
from tileweave_kernels.triton.moe.stages import Variant, fit_tiling, reduce_stage, split_of
from tileweave_kernels.triton.moe.tiling import COPIES, Tiling, tiling_for
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import on_device, through_triton
from tileweave_plan import Plan
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe import MoeSpec, max_blocks
from tileweave_plan.moe.graph import AXES, Layout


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
        super().__init__(spec, split_of(self.tiling), place)
        self.device, self.launch = device, launch
        self._launches = cache(self._prepare)

    def route(self, topk_ids: Tensor) -> Tensor:
        with on_device(self.device):
            table = routing.build_routing(topk_ids, self.spec.num_experts, self.tiling.block_rows)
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
        with binding.operand_buffers(job) as buffers, on_device(self.device):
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
        counts, height = self.rows_per_expert(job).cpu().long(), self.tiling.block_rows
        gaps = -counts % height
        rows = torch.arange(int(counts.sum())) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)

        def packed(blocks: Tensor) -> Tensor:
            halves = blocks.unflatten(1, (-1, height)).transpose(1, 2)
            return halves.flatten(0, 1).flatten(1)[rows.to(blocks.device)]

        named = {
            name: packed(tensor) if AXES.get(name) == "rows" and tensor.dim() == 3 else tensor
            for name, tensor in job.buffers.items()
        }
        if job.link:
            return named
        routes = routing.row_routes(job.routing, named["weights"].numel(), self.spec.num_experts)
        return named | {"row_token": routes // self.spec.top_k}

    def _prepare(self, plan: Plan, variant: Variant) -> Launches:
        launch = getattr(self.tiling, plan.direction) if self.launch == "auto" else self.launch
        kind = StagedLaunches if launch == "staged" else MegakernelLaunch
        return (ParallelLaunch if self.place else kind)(plan, self.tiling, variant, self.device)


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
                through_triton(
                    parallel_workers.reduce_kernel, grid, *arguments, num_warps=stage.warps
                )
        return out
