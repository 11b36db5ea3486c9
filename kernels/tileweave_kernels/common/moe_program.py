"""A backend's side of the routed expert FFN: a program for each shape, and its executables."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common import observe, routing
from tileweave_kernels.common.link import Link, window_fields
from tileweave_kernels.common.moe import (
    ALIGNMENT,
    GRADS,
    STACKS,
    Executable,
    LaunchMode,
    PassSignature,
    Stack,
    Tensors,
    parts_of,
)
from tileweave_kernels.common.workspace import Placement, Shapes, Workspace
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec, MoeSplit, ParallelMoe, SplitMoe, plan_parallel_moe
from tileweave_plan.moe.graph import AXES, FP8, ON_EXPERTS, Layout, layouts_of
from tileweave_plan.moe.spec import Problem
from tileweave_plan.reuse import lifetimes, shared_storage
from tileweave_plan.table import in_two


class MoeProgram(ABC):
    """A backend's way to run one spec. It keeps no tensor of a call."""

    needs_counts = True
    """Whether a link must have `counts` even with a fixed capacity."""

    def __init__(self, spec: MoeSpec) -> None:
        self.spec = spec
        self._executable = lru_cache(PLANS_KEPT)(lambda signature, _: self.bind(signature))

    @abstractmethod
    def bind(self, signature: PassSignature) -> Executable:
        """Plans a pass. It is called once for each signature and `state`."""

    def state(self) -> Hashable:
        """The global settings that `bind` reads."""
        return None

    def transports(self, device: torch.device) -> tuple[str, ...]:
        """Those that its executables run themselves, given a `place` and a link. Without
        "collective" among them, the core does the all-to-alls around one rank's passes."""
        return ()

    def window_fields(self, num_ranks: int, pulls: bool, num_tokens: int, num_rows: int) -> Shapes:
        """For push and pull: a window with room for that many tokens and received rows."""
        return window_fields(self.spec, num_ranks, pulls, num_tokens, num_rows)

    def run(
        self, direction: Direction, tensors: Tensors, link: Link | None = None, **fields: Any
    ) -> Tensors:
        """`fields` are the optional ones of `PassSignature`."""
        return self.executable(direction, tensors, link, **fields)(tensors, link)

    def executable(
        self, direction: Direction, tensors: Tensors, link: Link | None, **fields: Any
    ) -> Executable:
        stacks = [
            Stack(name, tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT)
            for name, tensor in tensors.items()
            if name in STACKS
        ]
        signature = PassSignature(
            direction,
            tensors["x"].device,
            tuple(stacks),
            tensors["ids"].dtype if direction == "forward" else None,
            observe.wanted() if observe.observers else None,
            link and link.place,
            **fields,
        )
        return self._executable(signature, self.state())


class MoeKernels(ABC):
    def lacks(self, spec: MoeSpec, device: torch.device) -> str | None:
        """What `spec` needs that these kernels do not have and what to do about it, or None."""
        return None

    def check_launch(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> None:
        """Raises `ValueError` if `spec` cannot be started in that way. Ranks have not met yet, so
        this is also the time to compile."""
        return None

    @abstractmethod
    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        """`launch` matters only to a backend that has more than one way to start a plan."""

    def routing_size(self, num_routes: int, num_experts: int) -> int:
        """The length of a routing table. Plain arithmetic: the compiler passes symbolic sizes."""
        return 2 * num_routes + num_experts

    def sum_routes(
        self, rows: Tensor, route_row: Tensor, weights: Tensor | None, out: Tensor
    ) -> None:
        """The arithmetic of the programs' reduce, for rows that came by all-to-all."""
        out.copy_(routing.sum_routes(rows, route_row, weights))


class PlanExecutable(ABC):
    """An `Executable` that runs the tasks of a `cpu` or `sm90` plan.

    Its defaults suit a backend with unpadded rows and the table of `common.routing`.
    """

    cast_dtype = torch.float32
    """Of the graph's FP8 buffers. In FP32 they hold each value times its block's scale."""

    def __init__(
        self, spec: MoeSpec, split: MoeSplit, signature: PassSignature, staged: bool = False
    ) -> None:
        """If `staged`, each op ends before the next begins."""
        self.spec, self.signature, self._z_width = spec, signature, spec.z_width
        self.stacks = {stack.name: stack for stack in signature.stacks}
        self.plan = whole = self._plan(split)
        self.num_experts = whole.num_ranks * spec.num_experts
        written = [name for op in whole.ops for name in op.writes]
        given = ["z", *(window_fields(spec, 1, False, 0, 0) if signature.place else ())]
        layouts = layouts_of(whole.spec)
        self.row_buffers = {n: layouts[n] for n in written if AXES[n] == "rows" and n not in given}
        dtypes = {FP8: self.cast_dtype}
        self.dtypes = {
            n: dtypes.get(v.dtype) or getattr(torch, v.dtype) for n, v in layouts.items()
        }
        self.for_wgrad: list[str] = []
        if signature.part != "whole":
            dgrad, wgrad = in_two(whole, ON_EXPERTS)
            self.plan = dgrad if signature.part == "dgrad" else wgrad
            self.for_wgrad = [n for n in self.row_buffers if any(n in op.reads for op in wgrad.ops)]
        self.workspace = self._workspace(whole, staged)

    def __call__(self, tensors: Tensors, link: Link | None) -> Tensors:
        signature, kept = self.signature, {}
        num_rows = link.num_rows if link else tensors["weights"].numel()
        size = self.size_for(num_rows)
        if signature.direction == "forward":
            kept = self.route(tensors, link)
            if signature.keep or signature.observed == "buffers":
                kept["z"] = tensors["x"].new_empty(num_rows, self._z_width)
        elif signature.part == "dgrad":
            kept = {name: tensors[name] for name in ("x", "weights", "dy", "routing")}
            for name in self.for_wgrad:
                shape = (size, *self.entry_shape(self.row_buffers[name]))
                kept[name] = tensors["x"].new_empty(shape, dtype=self.dtypes[name])
        if not (link or num_rows):
            for name in () if signature.accumulate else GRADS.intersection(tensors):
                tensors[name].zero_()
            return kept
        tensors = tensors | kept
        if link:
            tensors |= link.windows[self.plan.rank]
        placement = self.workspace.allocate(size, tensors)
        if (times := self.launch(tensors, placement, link)) is not None:
            observed = partial(self._observed, tensors, placement)
            observe.report(self.plan, times, self.rows_per_expert(tensors), observed)
        return kept

    @abstractmethod
    def launch(self, tensors: Tensors, placement: Placement, link: Link | None) -> Tensor | None:
        """Runs the tasks. Returns their `observe.new_times`, if anybody is watching."""

    def route(self, tensors: Tensors, link: Link | None) -> Tensors:
        """The "routing" of this rank's own routes, and any other tables."""
        ids, rows = tensors["ids"], self.signature.rows
        if rows == "routed":
            tables = {"routing": self.sort(ids)}
        else:
            table = routing.routing_of_sorted(ids, len(tensors["x"]), rows == "reversed")
            tables = {"routing": table.to(self.signature.device)}
        if link:
            tables["agreed_counts"] = torch.tensor(link.counts, dtype=torch.int32, device="cpu")
        return tables

    def sort(self, ids: Tensor) -> Tensor:
        return routing.build_routing(ids, self.num_experts)

    def size_for(self, num_rows: int) -> int:
        """The one number that the buffers' shapes follow from."""
        return num_rows

    def entry_shape(self, layout: Layout) -> tuple[int, ...]:
        """A row buffer has `size_for` entries of this shape."""
        return (layout.halves * layout.width,)

    def shapes(self, size: int) -> Shapes:
        """Of the workspace's buffers."""
        return {name: ((size, *entry), dtype) for name, (entry, dtype) in self._transient.items()}

    def rows_per_expert(self, tensors: Tensors) -> Tensor:
        if (place := self.signature.place) is None:
            return tensors["routing"][-self.spec.num_experts :]
        counts = tensors["agreed_counts"].view(place.num_ranks, place.num_ranks, -1)
        return counts[:, place.rank].sum(0)

    def unpadded(self, tensors: Tensors) -> Tensors:
        """The buffers as `observe.PassRecord` wants them."""
        return tensors | {"row_token": tensors["routing"] // self.spec.top_k}

    def _plan(self, split: MoeSplit) -> Plan[Problem]:
        direction, place = self.signature.direction, self.signature.place
        if place:
            problem = ParallelMoe(self.spec, split, *place[1:])
            return plan_parallel_moe(problem, direction, place.rank)
        if self.signature.part == "whole" and "dw1" not in self.stacks:
            split = replace(split, copies=split.copies - {"x_rows_again"})  # Only w1_grad gains.
        return plan_parallel_moe(SplitMoe(self.spec, split), direction, 0)

    def _workspace(self, plan: Plan[Problem], staged: bool) -> Workspace:
        signature, spec = self.signature, self.spec
        self._transient = {
            name: (self.entry_shape(layout), self.dtypes[name])
            for name, layout in self.row_buffers.items()
            if name not in self.for_wgrad and signature.part != "wgrad"
        }
        if signature.observed == "buffers":
            return Workspace(signature.device, self.shapes)
        if not staged or signature.place or signature.part != "whole":
            shapes, shared = self.shapes(1), shared_storage(plan, [*self._transient])
            aliases = {name: host for name, host in shared.items() if shapes[name] == shapes[host]}
            return Workspace(signature.device, self.shapes, aliases)
        results = {}
        for name in () if signature.accumulate else ("dw1", "dw2"):
            _, halves, height, width, _ = layouts_of(plan.spec)[name]
            height *= 1 if "dup" in self.stacks else halves
            dense = [(height * width, width, 1), (height * width, 1, height)]
            if (grad := self.stacks.get(name)) and grad.strides in dense and not grad.misalignment:
                results[name] = spec.num_experts * height * width * grad.dtype.itemsize
        return Workspace(signature.device, self.shapes, {}, lifetimes(plan), results)

    def _observed(self, tensors: Tensors, placement: Placement) -> Tensors:
        named = self.unpadded(placement.views(tensors))
        if self.signature.place:
            named = {n: v for n, v in named.items() if AXES.get(n) in ("tokens", "rows")}
            named = {n: v for n, v in named.items() if not n.startswith("published")}
        return named | {n: torch.cat(parts_of(tensors, n), 1) for n in self.stacks if n in AXES}
