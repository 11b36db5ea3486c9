"""How a matmul tile reads and writes its matrices.

Every operand is a stack [matrix, half, row, column]. The matrix is an expert or a block of rows.
Those along the first matmul's outputs have the activation's halves; the others have one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import triton
import triton.language as tl

from tileweave_kernels.common.moe import SCALES_OF, UP_OF, Stack
from tileweave_kernels.triton.device import narrow, prefetch
from tileweave_kernels.triton.launcher import Pointer, Size, TensorMap
from tileweave_kernels.triton.moe.packed import Decoding, load_packed

Access = Literal["tma", "pointers", "gather", "packed"]
Operand: TypeAlias = tl.core.base_value  # noqa: UP040  Triton cannot read a `type` statement.
"""A tensor descriptor, or a tuple with a pointer to each half."""

_TMA_ALIGNMENT = 16


@dataclass(frozen=True)
class View:
    """The compile-time part of an operand. "gather" reads a block's rows from [T, H] by token."""

    name: str
    access: Access
    halves: int
    height: int
    width: int
    matrix_stride: int
    row_stride: int
    column_stride: int
    tile_halves: int
    tile_rows: int
    tile_columns: int
    reach: int
    """Tasks go on to a multiple of this many columns: an epilogue cuts one tile into several."""
    decoding: Decoding | None = field(default=None, kw_only=True)


def fits_tma(strides: tuple[int, ...], itemsize: int) -> bool:
    *outer, inner = strides
    return inner == 1 and all(s > 0 and s * itemsize % _TMA_ALIGNMENT == 0 for s in outer)


def bind(view: View, num_experts: int, stacks: Mapping[str, Stack], itemsize: int) -> Any:
    """The argument for a view of one [matrices, halves·height, width], or of a (gate, up) pair.

    `itemsize` is that of the activations.
    """
    name, half = view.name, view.height * view.row_stride
    if view.access == "tma":
        count = num_experts if name in stacks else Size("num_blocks")
        shape = (1, view.halves, view.height, view.width)
        block = (1, view.tile_halves, view.tile_rows, view.tile_columns)
        return TensorMap(name, count, shape, (view.matrix_stride, half, view.row_stride, 1), block)
    if view.access == "packed":
        names = (name, UP_OF[name] if UP_OF.get(name) in stacks else name)
        return *map(Pointer, names), *(Pointer(SCALES_OF[each]) for each in names)
    if view.halves == 1:
        return (Pointer(name),)
    if (up := UP_OF.get(name, "")) in stacks:
        return Pointer(name), Pointer(up)
    return Pointer(name), Pointer(
        name, half * (stacks[name].dtype.itemsize if name in stacks else itemsize)
    )


@triton.jit
def _locate(
    operand: Operand,
    V: tl.constexpr,
    matrix: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tuple:
    """The pointers and the mask of a tile."""
    lines = tl.arange(0, V.tile_halves * V.tile_rows)[:, None]
    rows, columns = row + lines % V.tile_rows, column + tl.arange(0, V.tile_columns)[None, :]
    base = operand[0]
    if V.tile_halves == 2:
        base = tl.where(lines < V.tile_rows, base, operand[1])
    elif V.halves == 2:
        base = tl.where(half == 0, base, operand[1])
    base += matrix.to(tl.int64) * V.matrix_stride
    pointers = base + (rows.to(tl.int64) * V.row_stride + columns.to(tl.int64) * V.column_stride)
    return pointers, within(rows, V.height, V.tile_rows) & within(columns, V.width, V.reach)


@triton.jit
def within(indices: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """`indices` < SIZE, which costs nothing where tiles divide the size."""
    return tl.full(indices.shape, True, tl.int1) if SIZE % TILE == 0 else indices < SIZE


@triton.jit
def load_tile(
    operand: Operand,
    V: tl.constexpr,
    matrix: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """Zero outside the matrix. A tile of both halves has the gate's rows above the up's."""
    if V.access == "tma":
        tile = operand.load([matrix, half, row, column])
        return tile.reshape(V.tile_halves * V.tile_rows, V.tile_columns)
    elif V.access == "packed":
        return load_packed(operand, V, (matrix, half, row, column))
    else:
        pointers, mask = _locate(operand, V, matrix, half, row, column)
        return tl.load(pointers, mask, 0.0)


@triton.jit
def load_rows(
    operand: Operand,
    V: tl.constexpr,
    tokens: tl.tensor,
    block: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """A tile of a block's rows. A gather reads `tokens`, where a negative one gives zeros."""
    if V.access == "gather":
        columns = column + tl.arange(0, V.tile_columns)[None, :]
        pointers = operand[0] + tokens[:, None].to(tl.int64) * V.row_stride + columns
        mask = (tokens[:, None] >= 0) & within(columns, V.width, V.reach)
        return tl.load(pointers, mask, 0.0)
    else:
        return load_tile(operand, V, block, half, row, column)


@triton.jit
def store_tile(
    operand: Operand,
    V: tl.constexpr,
    matrix: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    """Writes FP32 `values` over a tile, or adds them to it. Only this task touches the tile."""
    if V.access == "tma":
        tile = values.reshape(1, 1, V.tile_rows, V.tile_columns)
        tl.static_assert(not ADD)
        operand.store([matrix, half, row, column], narrow(tile, operand.dtype))
    else:
        pointers, mask = _locate(operand, V, matrix, half, row, column)
        if ADD:
            values += tl.load(pointers, mask)
        tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def prefetch_tile(
    operand: Operand,
    V: tl.constexpr,
    matrix: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> None:
    """Starts moving `V.reach` columns of FP32 rows into L2, a cache line to a pointer."""
    if V.column_stride == 1:
        rows = tl.minimum(row + tl.arange(0, V.tile_rows), V.height - 1)[:, None]
        columns = tl.minimum(column + 32 * tl.arange(0, (V.reach + 31) // 32), V.width - 1)
        base = tl.where(half == 0, operand[0], operand[V.halves - 1])
        base += matrix.to(tl.int64) * V.matrix_stride
        prefetch(base + rows.to(tl.int64) * V.row_stride + columns[None, :])


@triton.jit
def split_columns(values: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """A tuple of tiles of `WIDTH` columns. An epilogue that takes them in turn saves registers."""
    if values.shape[1] == WIDTH:
        return (values,)
    else:
        pairs = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1)
        left, right = pairs.split()
        return split_columns(left, WIDTH) + split_columns(right, WIDTH)
