"""How FP8 operands lie in memory, and how values are cast into them.

Hopper's FP8 tensor cores want the summed axis contiguous in both operands. So every operand is a
stack [matrix, tile, 130, 128] of bytes. A tile is 128 lines of 128 E4M3 values along that axis,
with zeros past the matrix's edge, and then scales: one for each line, or of a weight only one.
They are powers of two, which BF16 holds in half the registers. A block of rows has its tiles in
order of column. An expert's weights have theirs in order of line, then of the summed axis.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweave_kernels.triton.device import INTERPRETED, prefetch
from tileweave_kernels.triton.launcher import Pointer, Size, TensorMap
from tileweave_kernels.triton.moe.operands import Operand
from tileweave_plan.moe.graph import Layout
from tileweave_plan.moe.spec import FP8_BLOCK
from tileweave_plan.sizes import ceil_div

DTYPE = torch.float8_e4m3fn
SHAPE = (FP8_BLOCK + 2, FP8_BLOCK)
SIDE, _HEIGHT = tl.constexpr(FP8_BLOCK), tl.constexpr(SHAPE[0])


@dataclass(frozen=True)
class Tiles:
    """The compile-time part of an FP8 operand."""

    name: str
    tma: bool
    across: int
    """The tiles of a block of rows, or those along a weight's summed axis."""
    down: int = 1
    """A weight's tiles along its other axis."""


def count_tiles(size: int, halves: int = 1) -> int:
    return halves * ceil_div(size, FP8_BLOCK)


def bind_tiles(view: Tiles, num_experts: int) -> Pointer | TensorMap:
    if not view.tma:
        return Pointer(view.name)
    count = num_experts if view.name in ("w1_8", "w2_8") else Size("num_blocks")
    shape = (view.across * view.down * SHAPE[0], FP8_BLOCK)
    return TensorMap(view.name, count, shape, (FP8_BLOCK, 1), (FP8_BLOCK, FP8_BLOCK))


def decoded(stack: Tensor, layout: Layout, transposed: bool) -> Tensor:
    """Blocks of rows in FP32, as [block, half and row, column]."""
    scales = stack[:, :, FP8_BLOCK:].flatten(2).view(torch.bfloat16)
    tiles = stack[:, :, :FP8_BLOCK].float() * scales[..., None]
    halves = (tiles.mT if transposed else tiles).unflatten(1, (layout.halves, -1))
    return halves.transpose(2, 3).flatten(3).flatten(1, 2)[..., : layout.width]


@triton.jit
def _start(stack: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return stack + tile.to(tl.int64) * (_HEIGHT * SIDE)


@triton.jit
def scales_of(stack: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """A pointer to the first."""
    return (_start(stack, tile) + SIDE * SIDE).to(tl.pointer_type(tl.bfloat16))


@triton.jit
def load_values(operand: Operand, V: tl.constexpr, tile: tl.tensor) -> tl.tensor:
    if V.tma:
        return operand.load([tile * _HEIGHT, 0])
    else:
        lines = tl.arange(0, SIDE)
        return tl.load(_start(operand, tile) + (lines[:, None] * SIDE + lines[None, :]))


@triton.jit
def prefetch_scales(stack: tl.tensor, tile: tl.tensor) -> None:
    prefetch(scales_of(stack, tile) + 64 * tl.arange(0, 2))


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_of(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude in FP32, or NaN. The interpreter is slow with a reduction of ours."""
    magnitudes = tl.abs(values.to(tl.float32))
    if INTERPRETED:
        return tl.max(magnitudes.to(tl.int32, bitcast=True), AXIS).to(tl.float32, bitcast=True)
    else:
        return tl.reduce(magnitudes, AXIS, _larger)


@triton.jit
def scale_for(largest: tl.tensor) -> tuple:
    """The least normal power of two that brings `largest` down to 448, and its inverse.

    The cast would turn an infinity into 448, so a block that is not finite gets a scale of NaN.
    """
    bits = tl.minimum(largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F800000)
    binade = (bits + 0x1FFFFF) & 0x7F800000  # 448 is 1.75 * 2**8.
    power = tl.maximum(binade - (8 << 23), 1 << 23)
    scale = tl.where(bits < 0x7F800000, power >> 16, 0x7FC0).to(tl.int16)
    return scale.to(tl.bfloat16, bitcast=True), ((254 << 23) - power).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Rounds FP32 of at most 448 to the nearest, which the interpreter's own cast does not."""
    if INTERPRETED:
        bits = values.to(tl.int32, bitcast=True)
        binade = tl.maximum((bits & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6)
        rounded = (tl.abs(values) + binade * 2.0**20) - binade * 2.0**20
        code = (rounded * 2.0**-120).to(tl.int32, bitcast=True) >> 20 & 0x7F | bits >> 24 & 0x80
        return code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        return values.to(tl.float8e4nv)


@triton.jit
def store_values(
    stack: tl.tensor, tile: tl.tensor, first: tl.constexpr, values: tl.tensor, T: tl.constexpr
) -> None:
    """Scaled FP32 values, from column `first` on. With `T`, each column becomes a line."""
    rows, columns = tl.arange(0, SIDE)[:, None], first + tl.arange(0, values.shape[1])[None, :]
    offsets = columns * SIDE + rows if T else rows * SIDE + columns
    tl.store(_start(stack, tile) + offsets, to_e4m3(values))


@triton.jit
def cast_by_rows(stack: tl.tensor, tile: tl.tensor, pieces: tl.tuple) -> None:
    """`pieces` lie side by side, and fill the tile."""
    largest = largest_of(pieces[0], 1)
    for index in tl.static_range(1, len(pieces)):
        largest = _larger(largest, largest_of(pieces[index], 1))
    scales, inverses = scale_for(largest)
    tl.store(scales_of(stack, tile) + tl.arange(0, SIDE), scales)
    for index in tl.static_range(len(pieces)):
        values = pieces[index].to(tl.float32) * inverses[:, None]
        store_values(stack, tile, index * values.shape[1], values, False)


@triton.jit
def cast_by_columns(
    stack: tl.tensor, tile: tl.tensor, first: tl.constexpr, piece: tl.tensor
) -> None:
    """Some columns of a block, from the tile's column `first` on."""
    scales, inverses = scale_for(largest_of(piece, 0))
    tl.store(scales_of(stack, tile) + first + tl.arange(0, piece.shape[1]), scales)
    store_values(stack, tile, first, piece.to(tl.float32) * inverses[None, :], True)
