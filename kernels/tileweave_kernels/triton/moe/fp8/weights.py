"""Casts the experts' weights before each pass. Nothing is kept, so nothing can be out of date."""

from collections.abc import Mapping
from dataclasses import dataclass

import triton
import triton.language as tl

from tileweave_kernels.common.moe import Stack
from tileweave_kernels.common.workspace import Shapes
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.launcher import Kernel, Pointer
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


def weight_casts(
    spec: MoeSpec, stacks: Mapping[str, Stack], transposed: bool
) -> tuple[list[Kernel], Shapes]:
    """The kernels that cast "w1" and "w2", and the buffers that they write."""
    shapes: Shapes = {}
    kernels, tile = [], (1, FP8_BLOCK, FP8_BLOCK)
    for name in ("w1", "w2"):
        sizes = (*layouts(spec)[name][1:4], *stacks[name].strides, *tile, FP8_BLOCK)
        source, target = (
            View(name, "pointers", *sizes),
            tiles_of_weights(name, spec, transposed, False),
        )
        num_tiles, constants = (
            target.across * target.down,
            as_constants(_Cast(source, target, transposed)),
        )
        arguments = (bind(source, spec.num_experts, stacks, 0), Pointer(target.name), constants)
        options = {"num_warps": 8}
        kernels.append(
            Kernel(cast_weights_kernel, spec.num_experts * num_tiles, arguments, options)
        )
        shapes[target.name] = (spec.num_experts, num_tiles, *SHAPE), DTYPE
    return kernels, shapes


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
