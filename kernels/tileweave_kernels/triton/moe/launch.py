"""Binds a MoE plan to a call's tensors and starts its kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.moe_interface import Experts, Launch, MoeInputs, MoeProgram, WeightGrads
from tileweave_kernels.status import DeferredError, raise_deferred
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import workers
from tileweave_kernels.triton.moe.operands import bind, is_aligned
from tileweave_kernels.triton.moe.routing import build_routing, routing_size
from tileweave_kernels.triton.moe.stages import (
    GATHERED_FROM,
    OPERANDS,
    Pass,
    Stage,
    Storage,
    Variant,
    buffer_shape,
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

_WORKERS_AN_SM = 4  # Those that do not fit start late, find no ticket and leave.
_ROW_BUFFERS = ("x_rows", "x_rows_again", "dy_rows", "y_rows", "dx_rows", "a", "weighted_a", "dz")
_captured: dict[int, TaskTable] = {}
"""Tables that a CUDA graph reads, which must outlive the cache."""

Buffers = dict[str, tuple[Tensor, ...]]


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


class Call(NamedTuple):
    """The tensors that tasks reach through plain pointers. None where a pass has no such tensor."""

    routing: Tensor
    weights: Tensor
    x: Tensor
    z: Tensor
    z_rows: int
    """How many rows of a block the forward puts in z: all, or none if no backward follows."""
    x_rows: Tensor | None
    out_rows: Tensor
    """The rows of y or of dx."""
    out: Tensor
    dy: Tensor | None = None
    dy_rows: Tensor | None = None
    weighted_a: Tensor | None = None
    dweight_parts: Tensor | None = None
    dweights: Tensor | None = None


class TritonMoeProgram:
    def __init__(self, spec: MoeSpec, tiling: Tiling, device: torch.device, launch: Launch) -> None:
        self.spec, self.device, self.launch = spec, device, launch
        self.tiling = fit_tiling(tiling, spec)
        self.num_workers = _WORKERS_AN_SM * gpu_of(device).num_sms
        self.plan = cache(self._plan)
        self._table = cache(self._build_table)
        self._stages = cache(self._make_stages)

    def route(self, topk_ids: Tensor) -> Tensor:
        with self._on_device():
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
        shapes = {}
        for name in _ROW_BUFFERS:
            halves, height, width = buffer_shape(name, spec, block_rows)
            shapes[name] = (num_blocks, halves * height, width)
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
        experts = _with_equal_strides(inputs.experts)
        buffers |= {"w1": experts.gate_up, "w2": (experts.down,)}
        if weight_grads is not None:
            grads = _with_equal_strides(weight_grads.into)
            buffers |= {"dw1": grads.gate_up, "dw2": (grads.down,)}
        stages = self._stages(direction, _variant(buffers, inputs.swiglu_limit, weight_grads))
        launch = getattr(self.tiling, direction) if self.launch == "auto" else self.launch
        with self._on_device():
            start = self._start_stages if launch == "staged" else self._start_megakernel
            start(direction, call, stages, buffers)
        if weight_grads is not None and grads is not weight_grads.into:
            for grad, computed in zip(weight_grads.into.gate_up, grads.gate_up, strict=True):
                grad.copy_(computed)
        self._raise_if_finished()

    def _start_stages(
        self, direction: Direction, call: Call, stages: dict[str, Stage], buffers: Buffers
    ) -> None:
        table = _hold(self._table(direction, tuple(stages), True))
        record = _FAILURE.record(self.device)
        for op, stage in stages.items():
            tasks = table.by_op[op]
            operands = _operands(stage, buffers) if op in OPERANDS else [None] * 3
            workers.stage_kernel[(len(tasks),)](
                call,
                len(call.x),
                tasks,
                record,
                *operands,
                as_constants(stage),
                num_warps=stage.warps,
                num_stages=stage.stages,
            )

    def _start_megakernel(
        self, direction: Direction, call: Call, stages: dict[str, Stage], buffers: Buffers
    ) -> None:
        ops, tiling = tuple(sorted(stages, key=lambda op: op not in OPERANDS)), self.tiling
        table = _hold(self._table(direction, ops, False))
        matmuls = [stages[op] for op in ops if op in OPERANDS]
        operands = [operand for stage in matmuls for operand in _operands(stage, buffers)]
        workers.megakernel[(self.num_workers,)](
            call,
            len(call.x),
            table.tasks,
            _FAILURE.record(self.device),
            table.cuts,
            len(table.tasks),
            table.tail,
            call.routing.new_zeros(table.num_counters),
            MAX_POLLS,
            *operands,
            *[None] * (12 - len(operands)),
            as_constants(
                Pass(tuple(map(stages.__getitem__, ops)), len(ops), tiling.block_rows, tiling.tma)
            ),
            num_warps=max(stage.warps for stage in matmuls),
            num_stages=min(tiling.w1_grad.stages, tiling.w2_grad.stages),
        )

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _raise_if_finished(self) -> None:
        """The interpreter has run a kernel by the time its launch returns."""
        if self.device.type == "cpu":
            raise_deferred()


def _with_equal_strides(experts: Experts) -> Experts:
    """One tile reads both halves of W1 with one set of strides."""
    if experts.gate_up[0].stride() == experts.gate_up[-1].stride():
        return experts
    dense = torch.contiguous_format
    return experts._replace(gate_up=tuple(t.clone(memory_format=dense) for t in experts.gate_up))


def _variant(buffers: Buffers, limit: float | None, weight_grads: WeightGrads | None) -> Variant:
    def storage(tensors: tuple[Tensor, ...]) -> Storage:
        first = tensors[0]
        return Storage(first.stride(), first.itemsize, len(tensors) == 1 and is_aligned(first))

    w1, w2 = storage(buffers["w1"]), storage(buffers["w2"])
    tf32 = w1.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "tf32" if tf32 else "ieee"
    if weight_grads is None:
        return Variant(w1, w2, None, None, False, limit, precision)
    dw1, dw2 = storage(buffers["dw1"]), storage(buffers["dw2"])
    return Variant(w1, w2, dw1, dw2, weight_grads.accumulate, limit, precision)


def _operands(stage: Stage, buffers: Buffers) -> list[Any]:
    views = (stage.left, stage.right, stage.out)
    names = OPERANDS[stage.op]
    return [bind(view, buffers[name]) for view, name in zip(views, names, strict=True) if view]


def _hold(table: TaskTable) -> TaskTable:
    """Keeps a table's memory from being reused while a stream or a graph may read it."""
    if table.tasks.is_cuda:
        if torch.cuda.is_current_stream_capturing():
            _captured[id(table)] = table
        else:
            stream = torch.cuda.current_stream()
            for tensor in (table.tasks, table.cuts, *table.by_op.values()):
                tensor.record_stream(stream)
    return table


_program = lru_cache(maxsize=PLANS_KEPT)(TritonMoeProgram)


class TritonMoe:
    def routing_size(self, num_routes: int, num_experts: int) -> int:
        return routing_size(num_routes, num_experts)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return _program(spec, tiling_for(spec, gpu_of(device).arch), device, launch)
