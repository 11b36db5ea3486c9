"""Binds a MoE plan to its kernels."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.link import Link, window_fields
from tileweave_kernels.common.moe import Executable, LaunchMode, PassSignature, Tensors
from tileweave_kernels.common.moe_program import MoeKernels, MoeProgram, PlanExecutable
from tileweave_kernels.common.status import raise_deferred
from tileweave_kernels.common.workspace import Placement, Shapes
from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.launcher import Kernel, Launches, Pointer, Size
from tileweave_kernels.triton.moe import failures, group, routing, workers
from tileweave_kernels.triton.moe.binding import Call, calls_of, operands_of
from tileweave_kernels.triton.moe.fp8 import tiles
from tileweave_kernels.triton.moe.fp8.weights import weight_casts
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
from tileweave_kernels.triton.tile_table import COPIES, Tiling, tiling_for
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec, max_blocks
from tileweave_plan.moe.graph import AXES, FP8, Layout, layouts
from tileweave_plan.sizes import ceil_div

WORKERS_AN_SM = 4  # Those that do not fit start late, find no ticket and leave.
MAX_POLLS = 2**25
"""A poll takes about half a microsecond, and the longest task a few milliseconds."""
_FIRST_WITH_FP8 = 89


class TritonMoe(MoeKernels):
    routing_size = staticmethod(routing.routing_size)  # type: ignore[assignment]

    def lacks(self, spec: MoeSpec, device: torch.device) -> str | None:
        first, height = spec.packings[0], spec.z_width // spec.activation.halves
        if first and height % first.byte_shape[0]:
            return "a Packed with a gate's and an up's code in one byte; use an even expert width"
        if not spec.fp8 or gpu_of(device).arch >= _FIRST_WITH_FP8:
            return None
        return (
            f"fp8={spec.fp8!r} on {device}, which needs an NVIDIA GPU of the Ada or Hopper "
            "generation or newer; leave it out, or check the recipe slowly with backend='torch'"
        )

    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        """In a group the tiles follow the tokens that a rank sends, as they do on one rank."""
        return _program(spec, tiling_for(spec, gpu_of(device).arch), launch)

    def sum_routes(
        self, rows: Tensor, route_row: Tensor, weights: Tensor | None, out: Tensor
    ) -> None:
        if weights is None:
            weights = rows.new_ones(route_row.shape, dtype=torch.float32)
        launches, height = _summing(rows.device, rows.dtype, rows.shape[1], route_row.shape[1])
        tensors = {"routing": (route_row + 1).int(), "weights": weights, "rows": rows, "out": out}
        launches.start(tensors, {"num_tokens": len(out), "tasks": ceil_div(len(out), height)})


@lru_cache(PLANS_KEPT)
def _summing(device: torch.device, _: torch.dtype, hidden: int, top_k: int) -> tuple[Launches, int]:
    stage, rows = reduce_stage(hidden, top_k), Pointer("rows")
    call = Call(Pointer("routing"), Pointer("weights"), rows, rows, 0, None, rows, Pointer("out"))
    arguments = (call, Size("num_tokens"), as_constants(stage))
    kernel = Kernel(workers.reduce_kernel, Size("tasks"), arguments, {"num_warps": stage.warps})
    return Launches([kernel], device), stage.rows


class TritonMoeProgram(MoeProgram):
    needs_counts = False

    def __init__(self, spec: MoeSpec, tiling: Tiling, launch: LaunchMode) -> None:
        super().__init__(spec)
        self.tiling, self.launch = fit_tiling(tiling, spec), launch

    def state(self) -> bool:
        """Whether FP32 is multiplied as TF32."""
        return self.spec.dtype == "float32" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def bind(self, signature: PassSignature) -> Executable:
        tiling, usual = self.tiling, getattr(self.tiling, signature.direction)
        if signature.place:
            # Rows land in whole blocks, which the matmuls read as they would their own copies.
            # The tile table's choice is for one rank: only the megakernel overlaps transfers.
            tiling, usual = replace(tiling, copies=COPIES), "megakernel"
        staged = (usual if self.launch == "auto" else self.launch) == "staged"
        return TritonMoeExecutable(self.spec, tiling, signature, staged, self.state())

    def transports(self, device: torch.device) -> tuple[str, ...]:
        return "push", "pull"


_program = lru_cache(PLANS_KEPT)(TritonMoeProgram)


class Queue(NamedTuple):
    """What the megakernel's workers share."""

    tasks: Tensor
    cuts: Tensor
    counters: Any
    record: Tensor
    times: Any


class TritonMoeExecutable(PlanExecutable):
    """Its row buffers are stacks of padded blocks."""

    cast_dtype = tiles.DTYPE

    def __init__(
        self, spec: MoeSpec, tiling: Tiling, signature: PassSignature, staged: bool, tf32: bool
    ) -> None:
        self.tiling, self.staged, device = tiling, staged, signature.device
        self._more_shapes: Shapes = {}
        super().__init__(spec, split_of(tiling, spec.activation.arity), signature, staged)
        self._on_cpu, self._num_sms = (
            device.type == "cpu" and interpreting(),
            gpu_of(device).num_sms,
        )
        kernels: list[Kernel] = []
        if signature.direction == "forward":
            kernels = routing.routing_kernels(signature, self.num_experts, tiling.block_rows)
            self._routing_alone = Launches([*kernels], device)
            most_chunks = ceil_div(spec.num_tokens * spec.top_k, routing.ROUTES_A_CHUNK)
            if signature.rows == "routed":
                self._more_shapes["chunk_counts"] = (self.num_experts, most_chunks), torch.int32
        if spec.fp8 and signature.part != "wgrad":
            casts, shapes = weight_casts(spec, self.stacks, signature.direction == "backward")
            kernels, self._more_shapes = kernels + casts, self._more_shapes | shapes
        if (
            signature.part == "wgrad"
        ):  # The kernels are compiled with pointers that it does not use.
            unused = {*self.row_buffers, "z", "dx", "dweights"}.difference(self.for_wgrad)
            self._more_shapes |= {name: ((0,), self.dtypes[name]) for name in unused}
        if signature.place:
            opening, tables = group.open_pass(self.plan, device)
            kernels, self._more_shapes = kernels + opening, self._more_shapes | tables
        kernels += self._workers(
            Variant(self.stacks, signature.accumulate, tf32, signature.sends_x)
        )
        self.launches = Launches(kernels, device, self.table.storages)
        self._sizes = lru_cache(PLANS_KEPT)(self._sizes_for)

    def _workers(self, variant: Variant) -> list[Kernel]:
        plan, tiling, device, staged = self.plan, self.tiling, self.signature.device, self.staged
        place, itemsize = self.signature.place, self.dtypes["x"].itemsize
        every = {
            s.op: s for s in sorted(stages_of(plan, tiling, variant), key=lambda s: not s.left)
        }
        stages = [s for s in every.values() if not staged or (place and not s.left)]
        self.table = table = build_task_table(plan, [*every], [s.op for s in stages], device)
        self.labels = [failures.Label(plan, part.order) for part in table.parts]
        self._num_counters = 0 if place or staged else len(plan.events) + 1
        tma, hoist = tiling.tma and not staged, tiling.hoist and not any(s.fp8 for s in stages)
        whole = as_constants(Megakernel((*stages,), len(stages), tiling.block_rows, tma, hoist))
        options = {
            "num_warps": max((s.warps for s in stages if staged or s.left), default=0),
            "num_stages": min(tiling.w1_grad.stages, tiling.w2_grad.stages),
        }
        call, source = calls_of(self._names(), tiling.block_rows)
        record, num_rows = (
            failures.FAILED.record(device),
            place.num_rows if place else Size("num_tokens"),
        )
        kernels, first = [], 0
        for (op, tasks, _), label in zip(table.parts, self.labels, strict=True):
            times = Pointer("times", 32 * first) if self.signature.observed else None
            first += len(tasks)
            if op is not None:
                stage = every[op]
                operands = (*operands_of(stage, self.stacks, itemsize), as_constants(stage))
                own = {"num_warps": stage.warps, "num_stages": stage.stages}
                arguments = (call, num_rows, tasks, record, times, *operands)
                kernels.append(Kernel(workers.stage_kernel, len(tasks), arguments, own))
                continue
            arguments = (
                *(call, source, place and group.peers_on(device)),
                Queue(tasks, table.cuts, Pointer("counters"), record, times),
                *(Size("num_tokens"), num_rows, plan.rank, len(tasks), table.tail),
                *(Size("timeout"), label.number),
                *(each for stage in stages for each in operands_of(stage, self.stacks, itemsize)),
                *(whole, place and group.constants_of(plan)),
            )
            function = workers.megakernel(len(stages))
            kernels.append(Kernel(function, Size("num_workers"), arguments, options))
        return kernels

    def _names(self) -> list[str]:
        """Of the buffers that a `Call` may point to."""
        signature, names = self.signature, [*self.row_buffers]
        if signature.place:
            names += window_fields(self.spec, 1, False, 0, 0)
        if signature.direction == "backward":
            return [*names, "z", "dy", "dx", "dweights"]
        return [*names, "y", *["z"] * (signature.keep or signature.observed == "buffers")]

    def route(self, tensors: Tensors, link: Link | None) -> Tensors:
        """Only allocates: the routing's kernels are the first of the pass."""
        x, num_routes = tensors["x"], tensors["weights"].numel()
        size = routing.routing_size(num_routes, self.num_experts)
        tables = {"routing": x.new_zeros(size, dtype=torch.int32)}
        if self.signature.rows != "routed":
            if tensors["ids"].device != x.device:
                tensors["ids"] = routing.uploaded(tensors["ids"], x)
            if not num_routes:  # No pass follows, and the counts must still be checked.
                self._routing_alone.start(tensors | tables, self._sizes(0))
        return tables | group.new_tables(self.plan, x) if link else tables

    def _sizes_for(self, num_tokens: int) -> dict[str, Any]:
        num_routes = num_tokens * self.spec.top_k
        return routing.sort_sizes(num_routes, self.num_experts) | {
            "num_tokens": num_tokens,
            "num_blocks": self.size_for(num_routes),
            "num_workers": WORKERS_AN_SM * self._num_sms,
            "timeout": MAX_POLLS,
        }

    def launch(self, tensors: Tensors, placement: Placement, link: Link | None) -> Tensor | None:
        table, device, sizes = self.table, self.signature.device, self._sizes(tensors["x"].shape[0])
        if self._num_counters:
            tensors["counters"] = tensors["routing"].new_zeros(self._num_counters)
        if self.signature.observed:
            tensors["times"] = observe.new_times(len(table.timed), device)
        if link is None:
            self.launches.start(tensors, sizes, placement)
            if self._on_cpu:  # The interpreter has run a kernel when its launch returns.
                raise_deferred()
        else:
            sizes = sizes | {
                "timeout": group.milliseconds(link.timeout),
                "watchdog": tensors["watchdog"],
            }
            sizes |= (
                {"num_workers": max(self._num_sms - link.spare_sms, 1)} if link.spare_sms else {}
            )
            # An allocation or a module load can wait for another stream's collective. That may wait
            # for a peer, on which kernels past the barrier hold every multiprocessor.
            self.launches.start(tensors, sizes, placement, link.before_launch)
        if (times := tensors.get("times")) is None:
            return None
        order = torch.as_tensor(table.timed, device=device)
        return times.new_zeros((len(self.plan.tasks) + 1, 4)).index_copy_(0, order, times)[:-1]

    def size_for(self, num_rows: int) -> int:
        """The number of blocks."""
        num_rows = place.num_rows if (place := self.signature.place) else num_rows
        return max_blocks(num_rows, self.spec.num_experts, self.tiling.block_rows)

    def entry_shape(self, layout: Layout) -> tuple[int, ...]:
        if layout.dtype == FP8:
            return tiles.count_tiles(layout.width, layout.halves), *tiles.SHAPE
        return layout.halves * self.tiling.block_rows, layout.width

    def shapes(self, size: int) -> Shapes:
        return super().shapes(size) | self._more_shapes

    def rows_per_expert(self, tensors: Tensors) -> Tensor:
        return routing.rows_per_expert(
            tensors.get("owner", tensors["routing"]), self.spec.num_experts
        )

    def unpadded(self, tensors: Tensors) -> Tensors:
        counts, height = self.rows_per_expert(tensors).cpu().long(), self.tiling.block_rows
        gaps = -counts % height
        rows = torch.arange(int(counts.sum())) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)
        named, rows = dict(tensors), rows.to(self.signature.device)
        for name, tensor in tensors.items():
            if AXES.get(name) != "rows" or name in ("z", "row_weights") or not tensor.numel():
                continue
            if tensor.dim() == 4:
                tensor = tiles.decoded(tensor, layouts(self.spec)[name], name.endswith("8t"))
            if tensor.dim() == 3:
                tensor = tensor.unflatten(1, (-1, height)).transpose(1, 2).flatten(0, 1).flatten(1)
            named[name] = tensor[rows]
        if self.signature.place:
            return named
        routes = routing.row_routes(
            named["routing"], named["weights"].numel(), self.spec.num_experts
        )
        return named | {"row_token": routes // self.spec.top_k}
