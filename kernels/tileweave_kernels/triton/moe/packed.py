"""Loads a tile of a quantised stack, and expands it in registers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd

import triton
import triton.language as tl

from tileweave_kernels.common.moe import SCALES_OF, UP_OF, Stack
from tileweave_kernels.triton.device import narrow
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.packing import NIBBLE_VALUES

_NF4 = tl.constexpr(NIBBLE_VALUES["nf4"])


@dataclass(frozen=True)
class Grid:
    """The codes or the scales. Each entry covers `rows` x `columns` values, and a tile reads one
    for every `row_step` x `column_step` of its own."""

    rows: int
    columns: int
    row_step: int
    column_step: int
    matrix_stride: int
    row_stride: int
    column_stride: int


@dataclass(frozen=True)
class Decoding:
    format: str
    high_first: bool
    is_pair: bool
    dtype: str
    codes: Grid
    scales: Grid


def decoding_of(
    spec: MoeSpec, name: str, stacks: Mapping[str, Stack], shape: Sequence[int], tile: Sequence[int]
) -> Decoding:
    """`shape` and `tile` are halves, rows and columns."""
    packing = spec.packings[name == "w2"]
    assert packing is not None

    def grid(rows: int, columns: int, stack: str) -> Grid:
        steps = gcd(rows, shape[1], tile[1]), gcd(columns, shape[2], tile[2])
        return Grid(rows, columns, *steps, *stacks[stack].strides)

    codes, scales = grid(*packing.byte_shape, name), grid(*packing[1:3], SCALES_OF[name])
    is_pair = UP_OF.get(name) in stacks
    return Decoding(packing.format, packing.high_first, is_pair, spec.dtype, codes, scales)


@triton.jit
def load_packed(operand: tl.tuple, V: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """`operand` has the codes of each half, and then their scales."""
    D: tl.constexpr = V.decoding
    ROWS: tl.constexpr = V.tile_halves * V.tile_rows
    codes, _ = _load_grid(operand[0], operand[1], V, D.codes, place)
    if D.format == "fp8":
        values = tl.where(codes & 0x7F == 0x7F, float("nan"), _minifloat(codes, 7, 7) * 256.0)
    else:
        low, high = _nibble(codes & 15, D.format), _nibble(codes >> 4, D.format)
        pairs = tl.join(high, low) if D.high_first else tl.join(low, high)
        if D.codes.rows == 2:
            pairs = pairs.permute(0, 2, 1)
        values = pairs.reshape(ROWS, V.tile_columns)
    scales, inside = _load_grid(operand[2], operand[3], V, D.scales, place)
    if scales.dtype == tl.uint8:
        exponents = scales.to(tl.uint32)
        is_extreme = (exponents == 0) | (exponents == 255)  # 2^-127 is subnormal, and 255 is NaN.
        scales = (exponents << 23 | is_extreme.to(tl.uint32) << 22).to(tl.float32, bitcast=True)
    scales = tl.where(inside, scales.to(tl.float32), 0.0)
    blocks = values.reshape(
        scales.shape[0], D.scales.row_step, scales.shape[1], D.scales.column_step
    )
    values = (blocks * scales[:, None, :, None]).reshape(ROWS, V.tile_columns)
    if D.dtype == "float32":
        return values
    else:
        return narrow(values, tl.bfloat16 if D.dtype == "bfloat16" else tl.float16)


@triton.jit
def _load_grid(
    first: tl.tensor, second: tl.tensor, V: tl.constexpr, G: tl.constexpr, place: tl.tuple
) -> tuple:
    """The entries under a tile, and which of them lie inside the matrix."""
    matrix, half, row, column = place
    lines = tl.arange(0, V.tile_halves * V.tile_rows // G.row_step)[:, None] * G.row_step
    rows = row + lines % V.tile_rows
    steps = column // G.column_step + tl.arange(0, V.tile_columns // G.column_step)[None, :]
    inside = (rows < V.height) & (steps < V.width // G.column_step)
    if V.tile_halves == 2:
        half = lines // V.tile_rows
    if V.decoding.is_pair:
        first = tl.where(half == 0, first, second)
    elif V.halves == 2:
        rows += half * V.height
    entries = steps // (G.columns // G.column_step)
    offsets = (rows // G.rows).to(tl.int64) * G.row_stride + entries.to(tl.int64) * G.column_stride
    return tl.load(first + matrix.to(tl.int64) * G.matrix_stride + offsets, inside, 0), inside


@triton.jit
def _minifloat(codes: tl.tensor, SIGN_BIT: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """The FP16 value with a code's sign, exponent and mantissa. Only its bias is off."""
    bits = codes.to(tl.uint16)
    bits = (bits >> SIGN_BIT << 15) | ((bits & ((1 << SIGN_BIT) - 1)) << SHIFT)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _nibble(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "mxfp4":
        return _minifloat(codes, 3, 9) * 16384.0
    elif FORMAT == "int4":
        return codes.to(tl.float32) - 8.0
    else:
        return _choose(codes, 0, 8)


@triton.jit
def _choose(codes: tl.tensor, FIRST: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """Among NF4's values from `FIRST` on, by the codes' bits from `BIT` down."""
    if BIT == 0:
        return tl.full(codes.shape, _NF4[FIRST], tl.float32)
    else:
        upper, lower = _choose(codes, FIRST + BIT, BIT // 2), _choose(codes, FIRST, BIT // 2)
        return tl.where(codes & BIT != 0, upper, lower)
