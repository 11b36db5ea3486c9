"""Device helpers shared by the mHC kernels.

In every kernel N is the number of streams, H the hidden size, K = N*N + 2N the number of logits,
and K_BLOCK the power of two that holds them. A task covers `ROWS` tokens. Values that exist once a
stream are tuples of tiles, so that a thread holds all streams of its elements and mixes them in
registers. A pointer is None where the form has no such tensor.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton import device
from tileweave_kernels.triton.device import INTERPRETED


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From FP32, two BF16 values to an instruction: one at a time is eight times slower."""
    if dtype == tl.bfloat16 and not INTERPRETED:
        code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        return tl.inline_asm_elementwise(
            code, "=r,r,r", [values], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        return device.narrow(values, dtype)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To FP32, in one instruction a value."""
    if values.dtype == tl.bfloat16 and not INTERPRETED:
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tl.inline_asm_elementwise(
            code, "=r,=r,r", [values], tl.float32, is_pure=True, pack=2
        )
    else:
        return values.to(tl.float32)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, 0.0))


@triton.jit
def store_halves(
    pointers: tl.tensor, distance: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Stores FP32 as it is, or as two BF16 halves, `distance` apart, that add up to 16 bits."""
    high = narrow(values, pointers.dtype.element_ty)
    tl.store(pointers, high, mask)
    if high.dtype == tl.bfloat16:
        store(pointers + distance, values - high.to(tl.float32), mask)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """A product that is accurate enough for activations of the given dtype."""
    if activation == tl.bfloat16:
        return device.dot(left, right, total, "ieee")
    else:
        precision: tl.constexpr = "tf32x3" if activation == tl.float16 else "ieee"
        product = device.dot(left.to(tl.float32), right.to(tl.float32), None, precision)
        # Triton would fold a plain addition into one long, less accurate running sum.
        return product if total is None else tl.fma(product, 1.0, total)


@triton.jit
def side_by_side(tiles: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """A power of two of `tiles` as one wide tile. No value leaves its register."""
    if COUNT == 1:
        return tiles[FIRST]
    else:
        left = side_by_side(tiles, FIRST, COUNT // 2)
        right = side_by_side(tiles, FIRST + COUNT // 2, COUNT // 2)
        pair = tl.permute(tl.join(left, right), (0, 2, 1))
        return tl.reshape(pair, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def in_runs(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The same values, held as loads and stores hold them: `RUN` adjacent columns in a thread.

    Triton spreads a product's layout to everything computed from it, which would scatter a token
    over all warps. It does not spread one through a gather, so this gathers along an axis of one.
    """
    NUM_RUNS: tl.constexpr = tile.numel // RUN
    runs = tl.trans(tl.reshape(tile, (NUM_RUNS, RUN)))[:, :, None]
    runs = tl.gather(runs, tl.zeros(runs.shape, tl.int32), 2)
    return tl.reshape(tl.trans(tl.reshape(runs, (RUN, NUM_RUNS))), tile.shape)


@triton.jit
def sum_shares(
    pointers: tl.tensor, mask: tl.tensor, num_shares: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Adds up partial sums in order. Four are loaded at a time, to wait for them together."""
    total = tl.zeros(pointers.shape, tl.float32)
    for first in range(0, num_shares, 4):
        for ahead in tl.static_range(4):
            # Not `&`: Triton 3.9's interpreter spreads a scalar comparison as integers.
            total += tl.load(pointers, tl.where(first + ahead < num_shares, mask, False), 0.0)
            pointers += stride
    return total


@triton.jit
def task_tile(num_column_tiles: tl.tensor) -> tl.tuple:
    """This program's row and column tile. Neighbours share their tokens, and so DRAM pages."""
    task = tl.program_id(0)
    return (task // num_column_tiles).to(tl.int64), task % num_column_tiles


@triton.jit
def load_each(
    pointers: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr, mask: tl.tensor
) -> tl.tuple:
    """`COUNT` FP32 tiles, `STRIDE` apart."""
    tiles: tl.tuple = ()
    for index in tl.static_range(COUNT):
        tiles += (load(pointers + index * STRIDE, mask),)
    return tiles


@triton.jit
def combine(
    weights: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr, tiles: tl.tuple
) -> tl.tensor:
    """The sum over i of weights[FIRST + i * STRIDE] * tiles[i]."""
    total = weights[FIRST] * tiles[0]
    for index in tl.static_range(1, len(tiles)):
        total += weights[FIRST + index * STRIDE] * tiles[index]
    return total


@triton.jit
def zeros_each(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return tiles


@triton.jit
def add_products(sums: tl.tuple, lefts: tl.tuple, rights: tl.tuple) -> tl.tuple:
    """Adds the row sums of every left times every right, left-major, into `sums`.

    A sum has one column for each run of values that a thread holds, so no thread waits for another
    until the caller adds up those columns, once, after its loop.
    """
    height: tl.constexpr = sums[0].shape[0]
    width: tl.constexpr = sums[0].shape[1]
    run: tl.constexpr = lefts[0].shape[1] // width
    totals: tl.tuple = ()
    for left in tl.static_range(len(lefts)):
        for right in tl.static_range(len(rights)):
            products = tl.reshape(lefts[left] * rights[right], (height, width, run))
            totals += (sums[left * len(rights) + right] + tl.sum(products, 2),)
    return totals
