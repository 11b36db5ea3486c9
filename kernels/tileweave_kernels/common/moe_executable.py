"""Both MoE passes, alone or over a link, up to the point where a backend runs the plan's tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link, Place
from tileweave_kernels.common.moe import (
    Grads,
    Launch,
    MoeInputs,
    MoeKernels,
    Stacks,
    WeightGrads,
)
from tileweave_kernels.common.sorted_rows import SortedRows
from tileweave_kernels.common.workspace import allocate, allocate_for_launches
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import Activation, MoeSpec, MoeSplit, ParallelMoe, SplitMoe
from tileweave_plan.moe.graph import AXES, FP8, ON_EXPERTS, Layout, layouts, layouts_of
from tileweave_plan.moe.schedule import plan_parallel_moe
from tileweave_plan.moe.spec import Problem
from tileweave_plan.table import in_two


class Pass(NamedTuple):
    """A plan, bound to one call's tensors."""

    plan: Plan[Problem]
    buffers: dict[str, Tensor]
    """By the plan's names, all but the weights. z is missing if no backward follows."""
    routing: Tensor
    """Of this rank's own routes."""
    experts: Stacks
    activation: Activation
    weight_grads: Grads | None
    link: Link | None


class Program(ABC):
    """A `MoeProgram`. With a `place` it pushes or pulls, and each pass needs a link.

    Its defaults suit a backend whose rows are not padded, and whose routing table is
    `tileweave_kernels.torch.moe.routing`'s.
    """

    cast_dtype = torch.float32
    """Of the graph's FP8 buffers. In FP32 they hold each value times its block's scale."""

    def __init__(self, spec: MoeSpec, split: MoeSplit, place: Place | None = None) -> None:
        self.spec, self.split, self.place = spec, split, place
        self.rank, self.num_ranks = (place.rank, place.num_ranks) if place else (0, 1)
        self._plans: dict[tuple[Direction, bool], tuple[Plan[Problem], dict[str, Layout]]] = {}
        self._workspace = lru_cache(PLANS_KEPT)(self._plan_and_shapes)

    @abstractmethod
    def route(self, topk_ids: Tensor) -> Tensor: ...

    def route_sorted(self, rows: SortedRows) -> Tensor:
        """What `route` would return for `rows.ids()`."""
        return self.route(rows.ids())

    @abstractmethod
    def run(self, job: Pass) -> Tensor | None:
        """Runs the tasks. Returns their `observe.new_times`, if anybody is watching."""

    def connect(self, link: Link, topk_ids: Tensor, counts: np.ndarray | None) -> Sequence[Tensor]:
        """The routing, then the link's tables. `counts` is [P, E], and vouches for the ids."""
        return self.route(topk_ids), torch.tensor(counts, dtype=torch.int32, device="cpu")

    def forward(self, inputs: MoeInputs, z: Tensor | None, link: Link | None = None) -> Tensor:
        x = inputs.x
        if z is None and observe.reads_buffers():
            z = x.new_empty((_num_rows(inputs, link), self.spec.z_width))
        y = torch.empty_like(x)
        self._start(
            self._bind("forward", inputs, {"y": y} if z is None else {"y": y, "z": z}, link)
        )
        return y

    def backward(
        self,
        inputs: MoeInputs,
        z: Tensor,
        dy: Tensor,
        weight_grads: WeightGrads | Grads | None,
        link: Link | None = None,
    ) -> tuple[Tensor, Tensor]:
        buffers, grads = _backward_buffers(inputs, z, dy), Grads.of(weight_grads, self.spec)
        frozen = grads is None or "w1" not in grads.into
        self._start(self._bind("backward", inputs, buffers, link, frozen, grads), grads)
        return buffers["dx"], buffers["dweights"]

    def backward_in_two(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor
    ) -> tuple[Tensor, Tensor, Callable[[Grads], None]]:
        """One rank's `backward`, less the weight gradients' tasks, and what runs those later."""
        buffers = _backward_buffers(inputs, z, dy)
        if job := self._bind("backward", inputs, buffers, None, frozen=False, whole=False):
            first, later = self._backward_plans
            self._start(job._replace(plan=first))
            read = {"x", "weights"}.union(*(op.reads for op in later.ops))
            kept = {name: t if name in read else t.new_empty(0) for name, t in buffers.items()}
            job = job._replace(plan=later, buffers=kept)
        return buffers["dx"], buffers["dweights"], partial(self._start, job)

    @cached_property
    def _backward_plans(self) -> tuple[Plan[Problem], Plan[Problem]]:
        """No event orders a task after a weight gradient, so none overwrites what it reads."""
        return in_two(self.plan("backward"), ON_EXPERTS)

    def plan(self, direction: Direction, frozen: bool = False) -> Plan[Problem]:
        spec, split, place = self.spec, self.split, self.place
        if place:
            problem = ParallelMoe(spec, split, place.num_ranks, place.num_rows, place.transport)
            return plan_parallel_moe(problem, direction, place.rank)
        if frozen:  # Only w1_grad gains from that copy.
            split = replace(split, copies=split.copies - {"x_rows_again"})
        return plan_parallel_moe(SplitMoe(spec, split), direction, 0)

    def is_staged(self, direction: Direction) -> bool:
        """Whether each op ends before the next begins."""
        return False

    def rows_shape(self, layout: Layout, num_rows: int) -> tuple[int, ...]:
        return num_rows, layout.halves * layout.width

    def rows_per_expert(self, job: Pass) -> Tensor:
        if job.link is None:
            return job.routing[-self.spec.num_experts :]
        (counts,) = job.link.tables
        return counts.view(self.num_ranks, self.num_ranks, -1)[:, self.rank].sum(0)

    def unpadded(self, job: Pass) -> dict[str, Tensor]:
        """The buffers as `observe.PassRecord` wants them."""
        return job.buffers | {"row_token": job.routing // self.spec.top_k}

    def _bind(
        self,
        direction: Direction,
        inputs: MoeInputs,
        buffers: dict[str, Tensor],
        link: Link | None,
        frozen: bool = True,
        grads: Grads | None = None,
        whole: bool = True,
    ) -> Pass | None:
        """Adds the workspace to `buffers`. A pass with nothing to compute is None."""
        x, num_rows = inputs.x, _num_rows(inputs, link)
        if link is None and not num_rows:
            return None
        plan, shapes = self._workspace(direction, frozen, num_rows)
        if link is not None:
            buffers |= link.windows[self.rank]
            shapes = {name: shape for name, shape in shapes.items() if name not in buffers}
        if whole and link is None and self.is_staged(direction) and not observe.reads_buffers():
            buffers |= allocate_for_launches(plan, shapes, x, self._dtypes, _unwritten(grads))
        else:
            buffers |= allocate(plan, shapes, x, self._dtypes)
        buffers["x"], buffers["weights"] = x, inputs.weights
        activation = self.spec.activation
        if inputs.swiglu_limit != activation.limit:
            activation = replace(activation, limit=inputs.swiglu_limit)
        experts = Stacks.of(inputs.experts, self.spec)
        return Pass(plan, buffers, inputs.routing, experts, activation, None, link)

    def _plan_and_shapes(
        self, direction: Direction, frozen: bool, num_rows: int
    ) -> tuple[Plan[Problem], dict[str, tuple[int, ...]]]:
        """The shapes are those of the row buffers that the pass writes, less z."""
        if (key := (direction, frozen)) not in self._plans:
            plan = self.plan(*key)
            written = {name for op in plan.ops for name in op.writes}.difference(["z"])
            rows = layouts_of(plan.spec).items()
            self._plans[key] = plan, {n: v for n, v in rows if v.axis == "rows" and n in written}
        plan, own = self._plans[key]
        return plan, {name: self.rows_shape(layout, num_rows) for name, layout in own.items()}

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        casts = (name for name, layout in layouts(self.spec).items() if layout.dtype == FP8)
        return dict.fromkeys(casts, self.cast_dtype) | {"dweight_parts": torch.float32}

    def _start(self, job: Pass | None, weight_grads: Grads | None = None) -> None:
        if job is None:
            if weight_grads is not None and not weight_grads.accumulate:
                for grad in weight_grads.into.values():
                    grad.zero_()
            return
        job = job if weight_grads is None else job._replace(weight_grads=weight_grads)
        if (times := self.run(job)) is not None:
            observe.report(job.plan, times, self.rows_per_expert(job), partial(self._observed, job))

    def _observed(self, job: Pass) -> dict[str, Tensor]:
        named = self.unpadded(job)
        if job.link is not None:
            named = {n: v for n, v in named.items() if AXES.get(n) in ("tokens", "rows")}
            named = {n: v for n, v in named.items() if not n.startswith("published")}
        grads = job.weight_grads.into if job.weight_grads else Stacks()
        for prefix, stacks in (("", job.experts), ("d", grads)):
            named |= {prefix + n: torch.cat(stacks.parts(n), 1) for n in stacks if n != "up"}
        return named


def _backward_buffers(inputs: MoeInputs, z: Tensor, dy: Tensor) -> dict[str, Tensor]:
    dx, dweights = torch.empty_like(inputs.x), torch.empty_like(inputs.weights)
    return {"z": z, "dy": dy, "dx": dx, "dweights": dweights}


def _unwritten(grads: Grads | None) -> dict[str, Tensor]:
    if grads is None or grads.accumulate:
        return {}
    return {f"d{name}": grads.into[name] for name in ("w1", "w2") if name in grads.into}


def _num_rows(inputs: MoeInputs, link: Link | None) -> int:
    return inputs.weights.numel() if link is None else link.num_rows


class LinkedKernels(MoeKernels, Protocol):
    """`MoeKernels` that can also push and pull."""

    counts_on_device: bool
    """Whether `Program.connect` can do without `counts`, so that the host reads nothing."""

    def linked_program(
        self, spec: MoeSpec, device: torch.device, place: Place, launch: Launch
    ) -> Program: ...

    def sum_routes(self, rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
        """The arithmetic of the programs' reduce, for rows that came by all-to-all. `route_row`
        is [T, K], with -1 for no route."""
