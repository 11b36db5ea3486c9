"""Binds a MoE plan to a call's tensors and starts its kernels."""

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_kernels.moe_interface import Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.status import DeferredError, raise_deferred
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import workers
from tileweave_kernels.triton.moe.binding import (
    WORKERS_AN_SM,
    Buffers,
    Call,
    hold,
    megakernel_operands,
    megakernel_options,
    named_tensors,
    on_device,
    operands_of,
    row_shapes,
    variant_of,
    weight_buffers,
)
from tileweave_kernels.triton.moe.routing import (
    build_routing,
    routing_size,
    row_routes,
    rows_per_expert,
)
from tileweave_kernels.triton.moe.stages import (
    GATHERED_FROM,
    OPERANDS,
    Pass,
    Stage,
    Variant,
    fit_tiling,
    make_stage,
    split_of,
)
from tileweave_kernels.triton.moe.task_table import TaskTable, build_task_table
from tileweave_kernels.triton.moe.tiling import Tiling, tiling_for
from tileweave_kernels.triton.offline import gpu_of
from tileweave_kernels.workspace import allocate
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe import MoeSpec, SplitMoe, max_blocks, plan_moe

MAX_POLLS = 2**25
"""A poll takes about half a microsecond, and the longest task a few milliseconds."""

_ROW_BUFFERS = ("x_rows", "x_rows_again", "dy_rows", "y_rows", "dx_rows", "a", "weighted_a", "dz")


def _describe_failure(details: Sequence[int]) -> Exception:
    kind, task, event, count, threshold = details[:5]
    if kind == workers.TILES_CHANGED.value:
        return RuntimeError(
            "the tile table changed between a MoE forward and its backward, so that backward "
            "computed nothing; call use_tile_table between steps"
        )
    return RuntimeError(
        f"task {task} of a MoE plan timed out waiting for event {event}, which had {count} of its "
        f"{threshold} signals; the results of that call are not valid"
    )


_FAILURE = DeferredError(_describe_failure)


class TritonMoeProgram:
    def __init__(self, spec: MoeSpec, tiling: Tiling, device: torch.device, launch: Launch) -> None:
        self.spec, self.device, self.launch = spec, device, launch
        self.tiling = fit_tiling(tiling, spec)
        self.num_workers = WORKERS_AN_SM * gpu_of(device).num_sms
        self.plan = cache(self._plan)
        self._table = cache(self._build_table)
        self._stages = cache(self._make_stages)

    def route(self, topk_ids: Tensor) -> Tensor:
        with on_device(self.device):
            routing = build_routing(topk_ids, self.spec.num_experts, self.tiling.block_rows)
        self._raise_if_finished()
        return routing

    def forward(self, inputs: MoeInputs, z: Tensor | None) -> Tensor:
        x, weights, routing = inputs[:3]
        y = torch.empty_like(x)
        if len(x):
            rows = self._allocate("forward", x)
            kept = (y, 0) if z is None else (z, self.tiling.block_rows)
            call = Call(routing, weights, x, *kept, rows.get("x_rows"), rows["y_rows"], y)
            self._run("forward", call, rows, inputs, None)
        return y

    def backward(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        x, weights, routing = inputs[:3]
        dx, dweights = torch.empty_like(x), torch.empty_like(weights)
        if len(x):
            rows = self._allocate("backward", x)
            num_parts = ceil_div(self.spec.intermediate_size, self.tiling.act_grad.columns)
            parts = weights.new_empty((*rows["weighted_a"].shape[:2], num_parts))
            shared = (routing, weights, x, z, 0, rows.get("x_rows_again"), rows["dx_rows"], dx)
            call = Call(*shared, dy, rows.get("dy_rows"), rows["weighted_a"], parts, dweights)
            self._run("backward", call, rows, inputs, weight_grads)
        elif weight_grads is not None and not weight_grads.accumulate:
            for grad in (*weight_grads.into.gate_up, weight_grads.into.down):
                grad.zero_()
        return dx, dweights

    def _plan(self, direction: Direction) -> Plan[SplitMoe]:
        return plan_moe(self.spec, split_of(self.tiling), direction)

    def _allocate(self, direction: Direction, x: Tensor) -> dict[str, Tensor]:
        spec, block_rows = self.spec, self.tiling.block_rows
        num_blocks = max_blocks(len(x) * spec.top_k, spec.num_experts, block_rows)
        shapes = row_shapes(_ROW_BUFFERS, spec, block_rows, num_blocks)
        return allocate(self.plan(direction), shapes, x)

    def _make_stages(self, direction: Direction, variant: Variant) -> dict[str, Stage]:
        """In the plan's order of ops."""
        frozen = ("w1_grad", "w2_grad") if variant.dw1 is None else ()
        ops = [op.name for op in self.plan(direction).ops if op.name not in frozen]
        return {op: make_stage(op, self.spec, self.tiling, variant) for op in ops}

    def _build_table(self, direction: Direction, ops: tuple[str, ...], staged: bool) -> TaskTable:
        return build_task_table(self.plan(direction), ops, staged, self.device)

    def _run(
        self,
        direction: Direction,
        call: Call,
        rows: dict[str, Tensor],
        inputs: MoeInputs,
        weight_grads: WeightGrads | None,
    ) -> None:
        buffers: Buffers = {
            name: (getattr(call, source),) for name, source in GATHERED_FROM.items()
        }
        buffers |= {name: (tensor,) for name, tensor in rows.items()}
        staged = (
            getattr(self.tiling, direction) if self.launch == "auto" else self.launch
        ) == "staged"
        with weight_buffers(inputs.experts, weight_grads) as weights, on_device(self.device):
            stages = self._stages(direction, variant_of(weights, inputs.swiglu_limit, weight_grads))
            # The megakernel wants its matmuls first.
            ops = tuple(stages if staged else sorted(stages, key=lambda op: op not in OPERANDS))
            table = self._table(direction, ops, staged)
            hold(table.tasks, table.cuts, *table.by_op.values())
            times = observe.new_times(len(table.tasks), self.device)
            start = self._start_stages if staged else self._start_megakernel
            start(call, [stages[op] for op in ops], table, buffers | weights, times)
        if times is not None:
            plan, counts = (
                self.plan(direction),
                rows_per_expert(call.routing, self.spec.num_experts),
            )
            tasks = [plan.tasks[index] for index in table.order]
            observe.report(
                plan,
                tasks,
                times,
                counts,
                lambda: self._tensors(call, rows, counts),
                inputs.experts,
                weight_grads,
            )
        self._raise_if_finished()

    def _tensors(self, call: Call, rows: dict[str, Tensor], counts: Tensor) -> dict[str, Tensor]:
        """What the tasks have read and written, by the names in the plan."""
        routes = row_routes(call.routing, call.weights.numel(), self.spec.num_experts)
        blocks = (
            rows if call.dweight_parts is None else rows | {"dweight_parts": call.dweight_parts}
        )
        named = named_tensors(call, blocks, counts, self.tiling.block_rows)
        return named | {"row_token": routes // self.spec.top_k}

    def _start_stages(
        self,
        call: Call,
        stages: list[Stage],
        table: TaskTable,
        buffers: Buffers,
        times: Tensor | None,
    ) -> None:
        record, first = _FAILURE.record(self.device), 0
        for stage in stages:
            tasks = table.by_op[stage.op]
            operands = operands_of(stage, buffers) if stage.op in OPERANDS else [None] * 3
            workers.stage_kernel[(len(tasks),)](
                call,
                len(call.x),
                tasks,
                record,
                None if times is None else times[first:],
                *operands,
                as_constants(stage),
                num_warps=stage.warps,
                num_stages=stage.stages,
            )
            first += len(tasks)

    def _start_megakernel(
        self,
        call: Call,
        stages: list[Stage],
        table: TaskTable,
        buffers: Buffers,
        times: Tensor | None,
    ) -> None:
        tiling, matmuls = self.tiling, [stage for stage in stages if stage.op in OPERANDS]
        workers.megakernel[(self.num_workers,)](
            call,
            len(call.x),
            table.tasks,
            _FAILURE.record(self.device),
            times,
            table.cuts,
            len(table.tasks),
            table.tail,
            call.routing.new_zeros(table.num_counters),
            MAX_POLLS,
            *megakernel_operands(matmuls, buffers),
            as_constants(Pass(tuple(stages), len(stages), tiling.block_rows, tiling.tma)),
            **megakernel_options(matmuls, tiling),
        )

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
