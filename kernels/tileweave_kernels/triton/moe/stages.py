"""Fits a tiling to a shape: the planner's split, and each op's compile-time constants."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from tileweave_kernels.common.moe import SCALES_OF, UP_OF, Stack
from tileweave_kernels.triton.moe.fp8.tiles import Tiles, count_tiles
from tileweave_kernels.triton.moe.fp8.weights import tiles_of_weights
from tileweave_kernels.triton.moe.operands import View, fits_tma
from tileweave_kernels.triton.moe.packed import decoding_of
from tileweave_kernels.triton.tile_table import OpTile, Tiling
from tileweave_plan import Op, Plan
from tileweave_plan.moe import Activation, Extent, MoeSpec, MoeSplit
from tileweave_plan.moe.graph import (
    CASTS,
    FP8,
    LOW_RANK,
    MATMULS,
    ON_EXPERTS,
    TRANSPOSING,
    bias_of,
    factors_of,
    layouts,
    scale_of,
    terms_of,
)
from tileweave_plan.moe.spec import FP8_BLOCK, RANK_TILE, Problem
from tileweave_plan.sizes import ceil_div

_COMBINE_TOKENS = 8
_MOVED_COLUMNS = 512
_DISPATCH_ROWS = 32
_OTHER_EPILOGUE = 32
"""In wider steps, the derivatives of other activations spill more registers than SwiGLU's."""
_TERMS = (("left", "right"), ("low", "factor"))


@dataclass(frozen=True)
class Casts:
    """The names of the FP8 buffers that an op writes."""

    by_rows: str | None = None
    by_columns: str | None = None
    weighted_a: str | None = None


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
    epilogue: int = 0
    warps: int = 4
    precision: str = "ieee"
    activation: Activation | None = None
    accumulate: bool = False
    scale: float = 1.0
    left: View | Tiles | None = None
    right: View | Tiles | None = None
    out: View | None = None
    low: View | None = None
    factor: View | None = None
    bias: View | None = None
    fp8: Casts | None = None
    """Of an op that multiplies or writes FP8. Its `low` is the dy that a bias multiplies."""

    @property
    def on_expert(self) -> bool:
        return self.op in ON_EXPERTS

    @property
    def takes_rows(self) -> bool:
        """Whether it can be the first op to read a block that peers have filled."""
        return self.op in ("up_proj", "act_grad", *CASTS)

    @property
    def transposes(self) -> bool:
        return self.op in TRANSPOSING

    @property
    def z_width(self) -> int:
        return self.width * (self.activation.arity if self.activation else 0)

    @property
    def reach(self) -> int:
        """The columns of one tile's result."""
        return self.columns // (self.z_width // self.width if self.op == "up_proj" else 1)


@dataclass(frozen=True)
class Megakernel:
    """The megakernel's constants. The matmuls come first among its stages."""

    stages: tuple[Stage, ...]
    num_ops: int
    block_rows: int
    tma: bool
    hoist: bool


class Variant(NamedTuple):
    """What a pass's kernels depend on, beyond the spec."""

    stacks: Mapping[str, Stack]
    """The parameters, and the gradients that are wanted."""
    accumulate: bool
    tf32: bool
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
    tiles = {op: _fit_tile(op, getattr(tiling, op), *sizes[op], spec) for op in MATMULS}
    weight_rows = min(tiling.weight_rows, _cover(max(hidden, width), spec))
    return replace(tiling, weight_rows=weight_rows, **tiles)  # type: ignore[arg-type]


def _cover(size: int, spec: MoeSpec | None = None) -> int:
    """With a spec, for a tile of one of its six matmuls."""
    return max(FP8_BLOCK if spec and spec.fp8 else 16, next_power_of_2(size))


def _fit_tile(op: str, tile: OpTile, num_columns: int, depth: int, spec: MoeSpec) -> OpTile:
    arity = spec.activation.arity if op == "up_proj" else 1
    columns = min(tile.columns // arity, _cover(num_columns, spec))
    if spec.fp8 and op == "up_proj":  # One scale's worth of the activation.
        columns = FP8_BLOCK
    num_tiles = ceil_div(num_columns, columns)
    # A loop that runs on into the next tile leaves no shared memory for LoRA's operands.
    ranks = {
        "up_proj": spec.gate_up.rank,
        "gate_grad": spec.gate_up.rank,
        "down_proj": spec.down.rank,
    }
    spans = range(1, 2 if op == "act_grad" or ranks.get(op) else tile.span + 1)
    is_heavy = op == "act_grad" and spec.activation != Activation(limit=spec.activation.limit)
    return tile._replace(
        columns=columns * arity,
        depth=min(tile.depth, _cover(depth, spec)),
        span=max(span for span in spans if num_tiles % span == 0),
        epilogue=min(tile.epilogue, columns, _OTHER_EPILOGUE if is_heavy else columns),
    )


def split_of(tiling: Tiling, arity: int = 2) -> MoeSplit:
    """The tasks of a fitted tiling."""
    widths = {op: getattr(tiling, op).columns * getattr(tiling, op).span for op in MATMULS}
    return MoeSplit(
        block_rows=tiling.block_rows,
        up_proj=widths["up_proj"] // arity,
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


def _tile_of(op: Op, spec: MoeSpec, tiling: Tiling) -> OpTile:
    """An op of LoRA or a bias takes the tile of a like matmul, narrowed to its own columns."""
    if op.name in MATMULS:
        return getattr(tiling, op.name)
    like = (
        tiling.up_proj
        if op.name in LOW_RANK
        else tiling.w1_grad
        if "1" in op.name
        else tiling.w2_grad
    )
    if op.name.startswith("lora_a"):
        return like
    columns = min(RANK_TILE, _cover(layouts(spec)[op.writes[0]].width))
    return like._replace(columns=columns, span=1, epilogue=columns)


def _movement(op: str, spec: MoeSpec, tiling: Tiling) -> Stage:
    hidden, width = spec.hidden_size, spec.intermediate_size
    num_parts = ceil_div(width, tiling.act_grad.columns)
    stage = Stage(op, hidden, spec.top_k, width, spec.num_experts, tiling.block_rows, num_parts)
    rows = _COMBINE_TOKENS if op == "combine" else min(_DISPATCH_ROWS, tiling.block_rows)
    columns = _MOVED_COLUMNS // 2 if spec.dtype == "float32" else _MOVED_COLUMNS
    return replace(stage, rows=rows, columns=min(columns, _cover(hidden)), warps=8)


def _matmul(op: Op, spec: MoeSpec, tiling: Tiling, variant: Variant) -> Stage:
    tile = _tile_of(op, spec, tiling)
    views = (_Fp8Views if spec.fp8 and op.name in MATMULS else _Views)(spec, tiling, variant, tile)
    return replace(
        _movement(op.name, spec, tiling),
        rows=0,
        columns=tile.columns,
        depth=tile.depth,
        stages=tile.stages,
        span=tile.span,
        epilogue=tile.epilogue,
        warps=tile.warps,
        precision="tf32" if variant.tf32 else "ieee",
        activation=spec.activation if op.name in ("up_proj", "act_grad") else None,
        accumulate=variant.accumulate and op.name in ON_EXPERTS,
        scale=scale_of(op.name, spec),
        **(views.on_expert(op) if op.name in ON_EXPERTS else views.on_block(op)),
    )


def _fp8(op: Op, spec: MoeSpec, tiling: Tiling, variant: Variant) -> Stage:
    """One of the six matmuls, or a cast."""
    forms = [name for name in op.writes if layouts(spec)[name].dtype == FP8]
    casts = Casts(None, *forms) if forms == ["x8t"] else Casts(*forms)
    if op.name in MATMULS:
        return replace(_matmul(op, spec, tiling, variant), fp8=casts)
    left = _Views(spec, tiling, variant, tiling.up_proj).to_cast(op.reads[0])
    span = split_of(tiling).columns(op.name) // FP8_BLOCK
    stage = _movement(op.name, spec, tiling)
    return replace(stage, rows=0, columns=FP8_BLOCK, span=span, left=left, fp8=casts)


def stages_of(plan: Plan[Problem], tiling: Tiling, variant: Variant) -> list[Stage]:
    """Of the ops that have work, in the plan's order. Frozen parameters get no gradients."""
    shape, stacks = plan.spec.shape, variant.stacks
    source = replace(shape, num_experts=plan.num_ranks * shape.num_experts)

    def has_work(op: Op) -> bool:
        if op.name in ON_EXPERTS:
            return op.writes[0] in stacks
        needs_x = op.name == "redispatch" or "x8t" in op.writes
        return bool(op.writes) and (variant.sends_x or not needs_x)

    def stage(op: Op) -> Stage:
        if shape.fp8 and op.name in MATMULS + CASTS:
            return _fp8(op, plan.spec.owner.shape, tiling, variant)
        if op.unit == "cube":
            return _matmul(op, plan.spec.owner.shape, tiling, variant)
        if plan.spec.transport is None:
            return _movement(op.name, shape, tiling)
        if op.name in ("publish", "reduce"):
            return replace(_movement("combine", source, tiling), op=op.name, num_dweight_parts=1)
        return replace(_movement("dispatch", source, tiling), op=op.name)

    return [stage(op) for op in plan.ops if has_work(op)]


def reduce_stage(hidden: int, top_k: int) -> Stage:
    """For the sum over routes on its own."""
    columns = min(_MOVED_COLUMNS, next_power_of_2(hidden))
    return Stage("reduce", hidden, top_k, rows=_COMBINE_TOKENS, columns=columns, warps=8)


class _Views(NamedTuple):
    """A tile's shape is its halves, rows and columns."""

    spec: MoeSpec
    tiling: Tiling
    variant: Variant
    tile: OpTile

    def on_block(self, op: Op) -> dict[str, Any]:
        activation, height, columns = (
            self.spec.activation,
            self.tiling.block_rows,
            self.tile.columns,
        )
        halves = activation.halves if op.name == "up_proj" else 1
        outputs, views = (halves, columns // halves), {}
        for (left, right), (rows, matrix) in zip(_TERMS, terms_of(op), strict=False):
            depth = min(self.tile.depth, _cover(layouts(self.spec)[rows].width))
            depth = self.tile.depth if left == "left" else depth
            views[left] = self._view(rows, (1, height, depth))
            shape = (*outputs, depth) if op.name in TRANSPOSING else (1, depth, columns)
            views[right] = self._view(matrix, shape)
        if bias := bias_of(op):
            shape = (*outputs, 1) if op.name in TRANSPOSING else (1, self.tile.depth, 1)
            views["bias"] = self._view(bias, shape)
        if op.name == "up_proj":
            return views | {"out": self._out("a", height, columns // activation.arity)}
        stride = 2 if op.name == "act_grad" and activation.interleaved else 1
        return views | {"out": self._out(op.writes[0], height, columns, stride)}

    def on_expert(self, op: Op) -> dict[str, Any]:
        """A bias's gradient has no right operand."""
        (dout, *inputs), (out,), depth = factors_of(op), op.writes, self.tile.depth
        height = self.tiling.weight_rows
        if op.name.startswith("lora_a"):
            height = min(RANK_TILE, _cover(layouts(self.spec)[out].height))
        views = {"left": self._view(dout, (1, depth, height))}
        if not op.name.startswith("bias"):
            views["right"] = self._view(inputs[0], (1, depth, self.tile.columns))
        adds = self.variant.accumulate
        return views | {"out": self._out(out, height, self.tile.columns, tma=not adds)}

    def to_cast(self, name: str) -> View:
        return self._view(name, (1, FP8_BLOCK, FP8_BLOCK), tma=False)

    def _out(self, name: str, height: int, reach: int, stride: int = 1, tma: bool = True) -> View:
        tile = (1, height, stride * self.tile.epilogue)
        return replace(self._view(name, tile, tma and self.tile.tma_store), reach=stride * reach)

    def _view(self, name: str, tile: tuple[int, int, int], tma: bool = True) -> View:
        axis, halves, height, width, dtype = layouts(self.spec)[name]
        height = height if axis == "experts" else self.tiling.block_rows
        shape, (*_, reach) = (halves, height, width), tile
        if axis == "tokens":
            return View(name, "gather", *shape, 0, width, 1, *tile, reach)
        stacks = self.variant.stacks
        if SCALES_OF.get(name) in stacks:
            decoding = decoding_of(self.spec, name, stacks, shape, tile)
            return View(name, "packed", *shape, 0, 0, 0, *tile, reach, decoding=decoding)
        dense = Stack(name, (halves * height * width, width, 1), getattr(torch, dtype), 0)
        _, strides, stored, misalignment = stacks.get(name, dense)
        whole, itemsize = not misalignment and UP_OF.get(name) not in stacks, stored.itemsize
        # A descriptor costs host time at each launch, which a small operand does not repay.
        is_small = any(word in name for word in ("low", "lora", "bias"))
        tma = tma and self.tiling.tma and whole and not is_small and fits_tma(strides, itemsize)
        return View(name, "tma" if tma else "pointers", *shape, *strides, *tile, reach)  # type: ignore[call-arg,arg-type]


class _Fp8Views(_Views):
    def on_block(self, op: Op) -> dict[str, Any]:
        ((rows, matrix),), columns = terms_of(op), self.tile.columns
        right = tiles_of_weights(matrix, self.spec, op.name not in TRANSPOSING, self.tiling.tma)
        views: dict[str, Any] = {"left": self._tiles(rows), "right": right}
        if bias := bias_of(op):
            views["bias"] = self._view(bias, (1, FP8_BLOCK, 1))
            if op.name == "act_grad":
                views["low"] = self.to_cast("dy" if "dy" in op.reads else "dy_rows")
        if op.name in ("down_proj", "gate_grad"):
            views["out"] = self._out(op.writes[0], FP8_BLOCK, columns)
        elif "dz" in op.writes:
            stride = 2 if self.spec.activation.interleaved else 1
            views["out"] = self._out("dz", FP8_BLOCK, FP8_BLOCK, stride)
        return views

    def on_expert(self, op: Op) -> dict[str, Any]:
        left, right = map(self._tiles, factors_of(op))
        tma = not self.variant.accumulate
        out = self._out(op.writes[0], FP8_BLOCK, self.tile.columns, tma=tma)
        return {"left": left, "right": right, "out": out}

    def _tiles(self, name: str) -> Tiles:
        layout = layouts(self.spec)[name]
        return Tiles(name, self.tiling.tma, count_tiles(layout.width, layout.halves))
