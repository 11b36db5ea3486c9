"""Binds a push or pull plan to a call's tensors and the group's windows, and starts its kernels."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from tileweave_kernels import observe
from tileweave_kernels.ep_interface import Link, OneSidedProgram, Operands, RankSpec
from tileweave_kernels.moe_interface import WeightGrads
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.ep import barrier, failures, segments, workers
from tileweave_kernels.triton.ep.task_table import encode
from tileweave_kernels.triton.moe import binding
from tileweave_kernels.triton.moe.binding import Call
from tileweave_kernels.triton.moe.routing import build_routing, rows_per_expert
from tileweave_kernels.triton.moe.stages import (
    OPERANDS,
    Pass,
    Stage,
    Variant,
    fit_tiling,
    make_stage,
    split_of,
)
from tileweave_kernels.triton.moe.tiling import COPIES, Tiling, tiling_for
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.triton.relaunch import on_device, through_triton
from tileweave_plan import Direction, Plan, codec
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe_ep import ParallelMoe, plan_parallel_moe

_LONGEST_TIMEOUT_MS = 2**31 - 1
_REDUCED_TOKENS, _REDUCED_COLUMNS = 8, 512
_PRIVATE_ROWS = {"forward": ("a", "y_rows"), "backward": ("dz", "weighted_a", "dx_rows")}


@dataclass(frozen=True)
class Group:
    """What the kernels know of the group when they are compiled."""

    num_ranks: int
    num_experts: int
    """On each rank."""
    block_rows: int
    pulls: bool = False
    backward: bool = False


class Peers(NamedTuple):
    """The parts of this rank's `Window` that no `Call` holds, and how to reach the others'."""

    addresses: Tensor
    arrivals: Tensor
    counts: Tensor
    counters: Tensor
    published_x: Tensor
    published_dy: Tensor
    published_weights: Tensor
    published_routes: Tensor
    agreed_counts: Tensor
    segments: Tensor
    timed_out: Tensor
    refused: Tensor


class Tables(NamedTuple):
    """What binds the plans to one call's routing."""

    source: Tensor
    owner: Tensor
    agreed_counts: Tensor
    segments: Tensor


class TritonOneSidedProgram:
    def __init__(self, spec: RankSpec, tiling: Tiling) -> None:
        shape, self.rank, self.device = spec.shape, spec.rank, spec.device
        # Rows land in whole blocks, which the matmuls then read as they would their own copies.
        self.tiling = replace(fit_tiling(tiling, shape), copies=COPIES)
        split = split_of(self.tiling)
        self.spec = ParallelMoe(shape, split, spec.num_ranks, spec.num_rows, spec.transport)
        self.group = Group(spec.num_ranks, shape.num_experts, self.tiling.block_rows)
        self.checksum = zlib.crc32(repr(codec.encode(split)).encode()) >> 1
        self.num_workers = binding.WORKERS_AN_SM * gpu_of(self.device).num_sms
        self.plan = cache(self._plan)
        self._tasks = cache(self._encode_tasks)
        self._stages = cache(self._make_stages)

    def rows_kept(self, counts: np.ndarray | None) -> int:
        if counts is None:
            return self.spec.num_rows
        return int(counts.reshape(len(counts), len(counts), -1)[:, self.rank].sum())

    def route(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Tables:
        """Opens the forward too. The kernels exchange the counts, whether or not the host has."""
        group, num_rows, num_blocks = self.group, self.spec.num_rows, self.spec.owner.num_blocks
        constants, num_experts = as_constants(group), group.num_ranks * group.num_experts
        with on_device(self.device):
            source = build_routing(topk_ids, num_experts, segments.SOURCE_ROWS.value, checked=False)
            agreed = source.new_empty(group.num_ranks * num_experts + 1)
            table = source.new_empty((num_blocks, group.num_ranks, 2, 4))
            opening = self._opening(link, Tables(source, source, agreed, table), "forward")
            num_unchecked = topk_ids.numel() if counts is None else 0
            message = (source, topk_ids, num_unchecked, num_rows, self.checksum)
            through_triton(barrier.open_forward, (1,), *opening, *message, agreed, constants)

            grid = (ceil_div(num_blocks, segments.AT_ONCE.value), group.num_ranks, 2)
            through_triton(
                segments.fill_segments, grid, agreed, table, self.rank, num_blocks, constants
            )
            ids = source.new_empty((num_rows, 1))
            runs = (ceil_div(num_rows, segments.ROWS_AT_ONCE.value),)
            through_triton(
                segments.fill_row_experts, runs, agreed, ids, self.rank, num_rows, constants
            )
            owner = build_routing(ids, group.num_experts, group.block_rows)
        return Tables(source, owner, agreed, table)

    def forward(
        self, link: Link, inputs: Operands, tables: Sequence[Tensor], z: Tensor | None
    ) -> Tensor:
        (x, weights, *_), home, tables = inputs, link.windows[self.rank], Tables(*tables)
        y, rows = torch.empty_like(x), self._rows("forward", x, x_rows=home.x_rows)
        kept = (y, 0) if z is None else (z, self.tiling.block_rows)
        owner = Call(tables.owner, home.row_weights, x, *kept, home.x_rows, rows["y_rows"], y)
        source = owner._replace(routing=tables.source, weights=weights, out_rows=home.returned)
        self._run("forward", link, inputs, tables, (owner, source), rows, None)
        return y

    def backward(
        self,
        link: Link,
        inputs: Operands,
        tables: Sequence[Tensor],
        x: Tensor,
        z: Tensor,
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        (dy, weights, *_), home, tables = inputs, link.windows[self.rank], Tables(*tables)
        with on_device(self.device):
            opening = self._opening(link, tables, "backward")
            through_triton(barrier.open_backward, (1,), *opening, as_constants(self.group))
        dx, dweights = torch.empty_like(x), torch.empty_like(weights)
        rows = self._rows("backward", x, x_rows_again=home.x_rows, dy_rows=home.dy_rows)
        num_parts = ceil_div(self.spec.shape.intermediate_size, self.tiling.act_grad.columns)
        parts = rows["dweight_parts"] = weights.new_empty((*rows["dy_rows"].shape[:2], num_parts))
        shared = (tables.owner, home.row_weights, x, z, 0, home.x_rows, rows["dx_rows"], dx)
        owner = Call(*shared, dy, home.dy_rows, rows["weighted_a"], parts, dweights)
        source = owner._replace(
            routing=tables.source,
            weights=weights,
            out_rows=home.returned,
            dweight_parts=home.returned_dweights,
        )
        self._run("backward", link, inputs, tables, (owner, source), rows, weight_grads)
        return dx, dweights

    def _plan(self, direction: Direction) -> Plan[ParallelMoe]:
        return plan_parallel_moe(self.spec, direction, self.rank)

    def _encode_tasks(self, direction: Direction, ops: tuple[str, ...]) -> Tensor:
        return torch.from_numpy(encode(self.plan(direction), ops)).to(self.device)

    def _make_stages(self, direction: Direction, variant: Variant) -> tuple[Stage, ...]:
        """The matmuls first, in the plan's order, and reduce last."""
        shape, tiling = self.spec.shape, self.tiling
        frozen = ("w1_grad", "w2_grad", "redispatch") if variant.dw1 is None else ()
        ops = [op.name for op in self.plan(direction).ops if op.writes and op.name not in frozen]
        source = replace(shape, num_experts=self.group.num_ranks * shape.num_experts)
        by_segment = make_stage("dispatch", source, tiling, variant)
        by_token = replace(make_stage("combine", source, tiling, variant), num_dweight_parts=1)
        owner = self.spec.owner.shape
        matmuls = [make_stage(op, owner, tiling, variant) for op in ops if op in OPERANDS]
        links = [
            replace(by_token if op in ("publish", "reduce") else by_segment, op=op)
            for op in ops
            if op not in OPERANDS
        ]
        return (*matmuls, *links)

    def _rows(self, direction: Direction, like: Tensor, **received: Tensor) -> dict[str, Tensor]:
        """The pass's row buffers, as stacks of blocks. Those `received` lie in the window."""
        owner, names = self.spec.owner, (*_PRIVATE_ROWS[direction], *received)
        shapes = binding.row_shapes(names, owner.shape, self.tiling.block_rows, owner.num_blocks)
        return {
            name: received[name][: shape[0] * shape[1]].view(shape)
            if name in received
            else like.new_empty(shape)
            for name, shape in shapes.items()
        }

    def _peers(self, link: Link, tables: Tables) -> Peers:
        home = link.windows[self.rank]
        in_window = (getattr(home, name) for name in Peers._fields[1:8])
        records = failures.TIMED_OUT.record(self.device), failures.REFUSED.record(self.device)
        return Peers._make((link.addresses, *in_window, *tables[2:], *records))

    def _opening(
        self, link: Link, tables: Tables, direction: Direction
    ) -> tuple[Peers, int, int, int]:
        num_counters = len(self.plan(direction).events) + 1
        return self._peers(link, tables), self.rank, num_counters, _milliseconds(link.timeout)

    def _run(
        self,
        direction: Direction,
        link: Link,
        inputs: Operands,
        tables: Tables,
        calls: tuple[Call, Call],
        rows: dict[str, Tensor],
        weight_grads: WeightGrads | None,
    ) -> None:
        tiling, pulls = self.tiling, self.spec.transport == "pull"
        group = replace(self.group, pulls=pulls, backward=direction == "backward")
        weights = binding.weight_buffers(inputs.experts, weight_grads)
        with weights as buffers, on_device(self.device):
            variant = binding.variant_of(buffers, inputs.swiglu_limit, weight_grads)
            stages = self._stages(direction, variant)
            tasks = self._tasks(direction, tuple(stage.op for stage in stages))
            binding.hold(tasks)
            times = observe.new_times(len(tasks), self.device)
            matmuls = [stage for stage in stages if stage.op in OPERANDS]
            buffers = buffers | {name: (tensor,) for name, tensor in rows.items()}
            through_triton(
                workers.parallel_megakernel,
                (self.num_workers,),
                *calls,
                self._peers(link, tables),
                tasks,
                times,
                len(inputs.tokens),
                self.spec.num_rows,
                len(tasks),
                self.rank,
                _milliseconds(link.timeout),
                *binding.megakernel_operands(matmuls, buffers),
                as_constants(Pass(stages, len(stages), tiling.block_rows, tiling.tma)),
                as_constants(group),
                **binding.megakernel_options(matmuls, tiling),
            )
        if times is not None:
            plan, counts = self.plan(direction), rows_per_expert(tables.owner, group.num_experts)

            def tensors() -> dict[str, Tensor]:
                named = binding.named_tensors(calls[1], rows, counts, tiling.block_rows)
                received = named.pop("x_rows_again" if group.backward else "x_rows")
                return named | {"x_rows": received, "row_weights": calls[0].weights}

            observe.report(plan, plan.tasks, times, counts, tensors, inputs.experts, weight_grads)


def _milliseconds(seconds: float) -> int:
    return min(max(round(1000 * seconds), 1), _LONGEST_TIMEOUT_MS)


_program = lru_cache(maxsize=PLANS_KEPT)(TritonOneSidedProgram)


class TritonExchange:
    counts_on_device = True

    def program(self, spec: RankSpec) -> OneSidedProgram:
        # The tiles follow the tokens that a rank sends, as they do on one rank.
        return _program(spec, tiling_for(spec.shape, gpu_of(spec.device).arch))

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        (num_tokens, top_k), hidden_size = route_row.shape, rows.shape[1]
        out = rows.new_empty((num_tokens, hidden_size))
        if weights is None:
            weights = rows.new_ones(route_row.shape, dtype=torch.float32)
        source = Call((route_row + 1).int(), weights, rows, rows, 0, None, rows, out)
        columns = min(_REDUCED_COLUMNS, next_power_of_2(hidden_size))
        stage = Stage("reduce", hidden_size, 0, 0, top_k, 0, 0, _REDUCED_TOKENS, columns, warps=8)
        if num_tokens:
            with on_device(rows.device):
                grid = (ceil_div(num_tokens, stage.rows),)
                arguments = (source, num_tokens, as_constants(stage))
                through_triton(workers.reduce_kernel, grid, *arguments, num_warps=stage.warps)
        return out
