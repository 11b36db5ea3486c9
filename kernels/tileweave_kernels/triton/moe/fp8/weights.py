"""Casts the experts' weights before each pass. Nothing is kept, so nothing can be out of date."""

from dataclasses import dataclass
from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe.fp8.tiles import (
    DTYPE,
    SHAPE,
    SIDE,
    Tiles,
    count_tiles,
    largest_of,
    scale_for,
    scales_of,
    store_values,
)
from tileweave_kernels.triton.moe.operands import Operand, View, bind, load_tile
from tileweave_kernels.triton.relaunch import launch, signature
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import layouts
from tileweave_plan.moe.spec import FP8_BLOCK


@dataclass(frozen=True)
class _Cast:
    source: View
    target: Tiles
    transposed: bool


def tiles_of_weights(name: str, spec: MoeSpec, transposed: bool, tma: bool) -> Tiles:
    """The backward sums over a matrix's outputs, so it needs the transpose."""
    _, halves, height, width, _ = layouts(spec)[name]
    inputs, outputs = count_tiles(width), count_tiles(height, halves)
    return Tiles(f"{name}_8", tma, *((outputs, inputs) if transposed else (inputs, outputs)))


@lru_cache(PLANS_KEPT)
def _cast_of(name: str, spec: MoeSpec, strides: tuple[int, int, int], transposed: bool) -> _Cast:
    _, halves, height, width, _ = layouts(spec)[name]
    tile = (1, FP8_BLOCK, FP8_BLOCK)
    source = View(name, "pointers", halves, height, width, *strides, *tile, FP8_BLOCK)
    return _Cast(source, tiles_of_weights(name, spec, transposed, False), transposed)


def cast_weights(
    stacks: dict[str, tuple[Tensor, ...]], spec: MoeSpec, transposed: bool
) -> dict[str, tuple[Tensor, ...]]:
    """Of "w1" and "w2", under the names of their `Tiles`."""
    results: dict[str, tuple[Tensor, ...]] = {}
    for name in ("w1", "w2"):
        first = stacks[name][0]
        cast = _cast_of(name, spec, first.stride(), transposed)
        num_tiles, constants = cast.target.across * cast.target.down, as_constants(cast)
        target = first.new_empty((len(first), num_tiles, *SHAPE), dtype=DTYPE)
        key = (first.device, constants, signature(*stacks[name]))
        arguments = (bind(cast.source, stacks[name]), target, constants)
        launch(cast_weights_kernel, len(first) * num_tiles, key, *arguments, num_warps=8)
        results[cast.target.name] = (target,)
    return results


@triton.jit
def cast_weights_kernel(source: Operand, target: tl.tensor, C: tl.constexpr) -> None:
    """One program for each tile."""
    tile = tl.program_id(0)
    across, down = tile % C.target.across, tile // C.target.across % C.target.down
    expert = tile // (C.target.across * C.target.down)
    row, column = across if C.transposed else down, down if C.transposed else across
    tiles_a_half: tl.constexpr = (C.source.height + SIDE - 1) // SIDE
    half, top = row // tiles_a_half, row % tiles_a_half * SIDE
    values = load_tile(source, C.source, expert, half, top, column * SIDE).to(tl.float32)
    scale, inverse = scale_for(largest_of(largest_of(values, 1), 0))
    tl.store(scales_of(target, tile), scale)
    store_values(target, tile, 0, values * inverse, C.transposed)
