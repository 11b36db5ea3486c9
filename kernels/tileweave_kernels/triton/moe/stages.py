"""Fits a tiling to a shape: the planner's split, and each op's compile-time constants."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from triton import next_power_of_2

from tileweave_kernels.triton.moe.operands import View, fits_tma
from tileweave_kernels.triton.moe.tiling import OpTile, Tiling
from tileweave_plan import Plan
from tileweave_plan.cache import ceil_div
from tileweave_plan.moe import Activation, Extent, MoeSpec, MoeSplit
from tileweave_plan.moe.graph import MATMULS, WEIGHT_GRADS, layouts
from tileweave_plan.moe.spec import Problem

_COMBINE_TOKENS = 8
_MOVED_COLUMNS = 512
_DISPATCH_ROWS = 32


@dataclass(frozen=True)
class Stage:
    """One op, as the kernels see it. Nothing here depends on the token count."""

    op: str
    hidden: int
    top_k: int
    width: int = 0
    num_experts: int = 0
    block_rows: int = 0
    num_dweight_parts: int = 1
    rows: int = 0
    columns: int = 0
    depth: int = 0
    stages: int = 1
    span: int = 1
    warps: int = 4
    precision: str = "ieee"
    activation: Activation | None = None
    accumulate: bool = False
    left: View | None = None
    right: View | None = None
    out: View | None = None


@dataclass(frozen=True)
class Megakernel:
    """The megakernel's constants. The matmuls come first among its stages."""

    stages: tuple[Stage, ...]
    num_ops: int
    block_rows: int
    tma: bool


class Storage(NamedTuple):
    """How a caller's stack of matrices lies in memory."""

    strides: tuple[int, ...]
    itemsize: int
    one_aligned_tensor: bool


class Variant(NamedTuple):
    """What a call's kernels depend on, beyond the shape."""

    w1: Storage
    w2: Storage
    dw1: Storage | None
    dw2: Storage | None
    accumulate: bool
    activation: Activation
    precision: str
    sends_x: bool


def fit_tiling(tiling: Tiling, spec: MoeSpec) -> Tiling:
    """Shrinks tiles that are larger than the matrices, and makes each span divide its row."""
    hidden, width = spec.hidden_size, spec.intermediate_size
    sizes = {
        "up_proj": (width, hidden),
        "down_proj": (hidden, width),
        "act_grad": (width, hidden),
        "gate_grad": (hidden, width),
        "w1_grad": (hidden, tiling.block_rows),
        "w2_grad": (width, tiling.block_rows),
    }
    tiles = {op: _fit_tile(op, getattr(tiling, op), *sizes[op]) for op in MATMULS}
    weight_rows = min(tiling.weight_rows, _cover(max(hidden, width)))
    return replace(tiling, weight_rows=weight_rows, **tiles)  # type: ignore[arg-type]


def _cover(size: int) -> int:
    return max(16, next_power_of_2(size))


def _fit_tile(op: str, tile: OpTile, num_columns: int, depth: int) -> OpTile:
    halves = 2 if op == "up_proj" else 1
    columns = min(tile.columns // halves, _cover(num_columns))
    num_tiles = ceil_div(num_columns, columns)
    spans = range(1, 2 if op == "act_grad" else tile.span + 1)
    return tile._replace(
        columns=columns * halves,
        depth=min(tile.depth, _cover(depth)),
        span=max(span for span in spans if num_tiles % span == 0),
        epilogue=min(tile.epilogue, columns),
    )


def split_of(tiling: Tiling) -> MoeSplit:
    """The tasks of a fitted tiling."""
    widths = {op: getattr(tiling, op).columns * getattr(tiling, op).span for op in MATMULS}
    return MoeSplit(
        block_rows=tiling.block_rows,
        up_proj=widths["up_proj"] // 2,
        down_proj=widths["down_proj"],
        act_grad=widths["act_grad"],
        gate_grad=widths["gate_grad"],
        w1_grad=Extent(tiling.weight_rows, widths["w1_grad"]),
        w2_grad=Extent(tiling.weight_rows, widths["w2_grad"]),
        combine=_COMBINE_TOKENS,
        lag=tiling.lag,
        group=tiling.group,
        copies=frozenset(tiling.copies),
    )


def make_stage(op: str, spec: MoeSpec, tiling: Tiling, variant: Variant) -> Stage:
    hidden, width = spec.hidden_size, spec.intermediate_size
    num_parts = ceil_div(width, tiling.act_grad.columns)
    stage = Stage(op, hidden, spec.top_k, width, spec.num_experts, tiling.block_rows, num_parts)
    if op not in MATMULS:
        rows = _COMBINE_TOKENS if op == "combine" else min(_DISPATCH_ROWS, tiling.block_rows)
        return replace(stage, rows=rows, columns=min(_MOVED_COLUMNS, _cover(hidden)), warps=8)
    tile: OpTile = getattr(tiling, op)
    left, right, out = _Views(spec, tiling, variant, tile).of(op)
    return replace(
        stage,
        columns=tile.columns,
        depth=tile.depth,
        stages=tile.stages,
        span=tile.span,
        warps=tile.warps,
        precision=variant.precision,
        activation=variant.activation if op in ("up_proj", "act_grad") else None,
        accumulate=variant.accumulate and op in WEIGHT_GRADS,
        left=left,
        right=right,
        out=out,
    )


def stages_of(plan: Plan[Problem], tiling: Tiling, variant: Variant) -> list[Stage]:
    """Of the ops that have work, in the plan's order. Frozen weights get no gradients."""
    idle = WEIGHT_GRADS * (variant.dw1 is None) + ("redispatch",) * (not variant.sends_x)
    shape = plan.spec.shape
    source = replace(shape, num_experts=plan.num_ranks * shape.num_experts)

    def stage(op: str) -> Stage:
        if op in MATMULS or plan.spec.transport is None:
            return make_stage(op, plan.spec.owner.shape, tiling, variant)
        if op in ("publish", "reduce"):
            by_token = make_stage("combine", source, tiling, variant)
            return replace(by_token, op=op, num_dweight_parts=1)
        return replace(make_stage("dispatch", source, tiling, variant), op=op)

    return [stage(op.name) for op in plan.ops if op.writes and op.name not in idle]


def reduce_stage(hidden: int, top_k: int) -> Stage:
    """For the sum over routes on its own."""
    columns = min(_MOVED_COLUMNS, next_power_of_2(hidden))
    return Stage("reduce", hidden, top_k, rows=_COMBINE_TOKENS, columns=columns, warps=8)


OPERANDS = {
    "up_proj": ("x_rows", "w1", "a"),
    "down_proj": ("a", "w2", "y_rows"),
    "act_grad": ("dy_rows", "w2", "dz"),
    "gate_grad": ("dz", "w1", "dx_rows"),
    "w1_grad": ("dz", "x_rows_again", "dw1"),
    "w2_grad": ("dy_rows", "weighted_a", "dw2"),
}
"""The left, right and output buffer of each matmul."""

GATHERED_FROM = {"x_rows": "x", "x_rows_again": "x", "dy_rows": "dy"}
"""Where a matmul finds these rows when no task copies them."""


class _Views(NamedTuple):
    spec: MoeSpec
    tiling: Tiling
    variant: Variant
    tile: OpTile

    def of(self, op: str) -> tuple[View, View, View]:
        left, right, out = OPERANDS[op]
        columns, depth, tma = self.tile.columns, self.tile.depth, self.tiling.tma
        if op in WEIGHT_GRADS:
            height = self.tiling.weight_rows
            left_tile, right_tile = (1, depth, height), (1, depth, columns)
        else:
            height = self.tiling.block_rows
            transposed = {"up_proj": (2, columns // 2, depth), "down_proj": (1, columns, depth)}
            left_tile, right_tile = (1, height, depth), transposed.get(op, (1, depth, columns))
        adds = self.variant.accumulate and out in ("dw1", "dw2")
        tma_store = tma and self.tile.tma_store and not adds
        written = self._view(out, (1, height, self.tile.epilogue), tma_store)
        return (
            self._view(left, left_tile, tma),
            self._view(right, right_tile, tma),
            replace(written, reach=columns // 2 if op == "up_proj" else columns),
        )

    def _view(self, name: str, tile: tuple[int, int, int], tma: bool) -> View:
        axis, halves, height, width, _ = layouts(self.spec)[name]
        height = height if axis == "experts" else self.tiling.block_rows
        shape, (*_, reach) = (halves, height, width), tile
        if name in GATHERED_FROM and name not in self.tiling.copies:
            return View("gather", *shape, 0, width, 1, *tile, reach)
        dense = Storage((halves * height * width, width, 1), self.variant.w1.itemsize, True)
        strides, itemsize, whole = getattr(self.variant, name, dense)
        tma = tma and whole and fits_tma(strides, itemsize)
        return View("tma" if tma else "pointers", *shape, *strides, *tile, reach)  # type: ignore[call-arg]
