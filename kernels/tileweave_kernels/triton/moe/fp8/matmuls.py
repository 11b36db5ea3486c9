"""The FP8 ops, each as the function that computes one task. Names are as in `moe.matmuls`.

`left` and `right` are stacks of `tiles`, and `more` is a `binding.Fp8Operands`. A result of 256
columns is two parts of 128, which share each load of the left operand. The tensor cores sum 128
terms with fewer bits than FP32 has, and each such product is scaled and added to an FP32 total.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import INTERPRETED, narrow, prefetch
from tileweave_kernels.triton.moe.activation import activate, activation_grad, terms_of
from tileweave_kernels.triton.moe.fp8.tiles import (
    SIDE,
    cast_by_columns,
    cast_by_rows,
    load_values,
    prefetch_scales,
    scales_of,
)
from tileweave_kernels.triton.moe.matmuls import (
    bias_products,
    load_z,
    locate_z,
    prefetch_z,
    read_routes,
    store_parts,
    store_zeros,
    tokens_of,
)
from tileweave_kernels.triton.moe.operands import (
    load_rows,
    load_tile,
    prefetch_tile,
    split_columns,
    store_tile,
)
from tileweave_kernels.triton.moe.routing import read_block, read_expert

_AHEAD = tl.constexpr(2)
"""Scales go straight to registers, so they are sent to L2 this many steps before."""


@triton.jit
def run_fp8_tile(
    call: tl.tuple, rows: tl.tuple, operands: tl.tuple, tile: tl.tuple, S: tl.constexpr
) -> None:
    if S.op == "up_proj":
        _up_proj(call, rows, operands, tile.row, tile.column, S)
    elif S.op == "act_grad":
        _act_grad(call, rows, operands, tile.row, tile.column, S)
    elif S.on_expert:
        _weight_grad(call, operands, tile.row, tile.column, tile.expert, S)
    elif S.right is not None:
        _project(rows, operands, tile.row, tile.column, S)
    else:
        _cast_rows(rows, operands, tile.row, tile.column, S)


@triton.jit
def _cast_rows(
    rows: tl.tuple, operands: tl.tuple, block: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> None:
    """cast_x and cast_dy. On one rank they also gather the block's tokens."""
    source, _, _, more = operands
    tokens = tokens_of(read_routes(rows.row_route, block * SIDE, SIDE), S)
    across: tl.constexpr = (S.hidden + SIDE - 1) // SIDE
    for index in range(column * S.span, tl.minimum(column * S.span + S.span, across)):
        values = load_rows(source, S.left, tokens, block, 0, 0, index * S.columns)
        if more.by_rows is not None:
            cast_by_rows(more.by_rows, block * across + index, (values,))
        if more.by_columns is not None:
            cast_by_columns(more.by_columns, block * across + index, 0, values)


@triton.jit
def _add_scaled(total: tl.tensor, product: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The compiler may not put this off until after the next product: the two do not fit."""
    if INTERPRETED:
        return total + product * scales
    else:
        instruction: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        terms = product, scales, total
        return tl.inline_asm_elementwise(instruction, "=f,f,f,f", terms, tl.float32, False, 1)


@triton.jit
def _kept(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounded to `dtype`, and two to a register until a row's scale is known."""
    values = narrow(values, dtype)
    if not INTERPRETED and dtype != tl.float32:
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2
        )
    return values


@triton.jit
def _block_products(
    operands: tl.tuple,
    block: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    APART: tl.constexpr,
    S: tl.constexpr,
) -> tuple:
    """A block's rows times its expert's weights, for each part: from the weights' row of tiles
    `first`, and from the one `APART` further. A part past the last repeats that."""
    left, right, _, more = operands
    steps: tl.constexpr = S.left.across
    own = block * steps
    one = (expert * S.right.down + first) * steps
    two = (expert * S.right.down + tl.minimum(first + APART, S.right.down - 1)) * steps
    total, second = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    lines = tl.arange(0, SIDE)
    for step in tl.range(steps, num_stages=S.stages):
        ahead = tl.minimum(step + _AHEAD, steps - 1)
        prefetch_scales(more.left, own + ahead)
        prefetch(scales_of(more.right, tl.where(tl.arange(0, 2) == 0, one, two) + ahead))
        inputs = load_values(left, S.left, own + step)
        scales = tl.load(scales_of(more.left, own + step) + lines)
        scale = tl.load(scales_of(more.right, one + step))
        product = tl.dot(inputs, load_values(right, S.right, one + step).T)
        total = _add_scaled(total, product, (scales.to(tl.float32) * scale.to(tl.float32))[:, None])
        if S.columns > SIDE:
            scale = tl.load(scales_of(more.right, two + step))
            product = tl.dot(inputs, load_values(right, S.right, two + step).T)
            second = _add_scaled(
                second, product, (scales.to(tl.float32) * scale.to(tl.float32))[:, None]
            )
    if S.columns > SIDE:
        return total, second
    else:
        return (total,)


@triton.jit
def _with_bias(values: tl.tensor, more: tl.tuple, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    if S.bias is not None:
        expert, half, first = place
        values += load_tile(more.bias, S.bias, expert, half, first, 0).T
    return values


@triton.jit
def _up_proj(
    call: tl.tuple,
    rows: tl.tuple,
    operands: tl.tuple,
    block: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """z, and one tile of its activation. The parts are the gate and the up, unless interleaved."""
    more = operands[3]
    A: tl.constexpr = S.activation
    stride: tl.constexpr = A.arity // A.halves
    across: tl.constexpr = (S.width + SIDE - 1) // SIDE
    steps: tl.constexpr = SIDE // S.epilogue
    expert, first_z_row, num_rows = read_block(rows.blocks, block)
    num_kept = tl.minimum(num_rows, call.z_rows)
    for index in tl.range(S.span, num_stages=S.stages, flatten=S.span > 1):
        tile = column * S.span + index
        totals = _block_products(
            operands, block, expert, tile * stride, 1 if A.interleaved else across, S
        )
        parts = ()  # type: tuple
        for part in tl.static_range(A.arity):
            first = (tile * stride + part * (stride - 1)) * SIDE
            total = _with_bias(totals[part], more, (expert, part % A.halves, first), S)
            parts += split_columns(total, S.epilogue * stride)
        pieces = ()  # type: tuple
        for step in tl.static_range(steps):
            start = tile * SIDE + step * S.epilogue
            if A.interleaved:
                gate, up = parts[step].reshape(SIDE, S.epilogue, 2).split()
            else:
                gate, up = parts[step], parts[len(parts) - steps + step]
            gate, up = narrow(gate, call.x.dtype.element_ty), narrow(up, call.x.dtype.element_ty)
            pointers, mask = locate_z(call.z, first_z_row, num_kept, start, S)
            tl.store(pointers, gate, mask)
            if A.gated:
                tl.store(pointers + S.width, up, mask)
            a = activate(terms_of(gate.to(tl.float32), up.to(tl.float32), A), A)
            if A.interleaved and S.width % S.reach != 0:
                a = tl.where(start + tl.arange(0, S.epilogue)[None, :] < S.width, a, 0.0)
            pieces += (_kept(a, call.x.dtype.element_ty),)
        cast_by_rows(more.by_rows, block * across + tile, pieces)


@triton.jit
def _project(
    rows: tl.tuple, operands: tl.tuple, block: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> None:
    """down_proj and gate_grad."""
    _, _, out, more = operands
    expert, _, _ = read_block(rows.blocks, block)
    for index in tl.range(S.span, num_stages=S.stages, flatten=S.span > 1):
        first = (column * S.span + index) * (S.columns // SIDE)
        totals = _block_products(operands, block, expert, first, 1, S)
        for part in tl.static_range(len(totals)):
            start = (first + part) * SIDE
            total = _with_bias(totals[part], more, (expert, 0, start), S)
            store_parts(out, block, 0, 0, start, total, S)


@triton.jit
def _act_grad(
    call: tl.tuple,
    rows: tl.tuple,
    operands: tl.tuple,
    block: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """da, and from it and z: both casts of dz, the weighted a's, and a part of dweights."""
    more = operands[3]
    expert, first_z_row, num_rows = read_block(rows.blocks, block)
    routes = read_routes(rows.row_route, block * SIDE, SIDE)
    first = column * (S.columns // SIDE)
    prefetch_z(call.z, first_z_row, num_rows, first * SIDE, S)
    products = tl.zeros((SIDE,), tl.float32)
    if S.bias is not None:
        task = (tokens_of(routes, S), block, expert, column)
        products = bias_products(more.exact, more.bias, task, S.low, S)
    totals = _block_products(operands, block, expert, first, 1, S)
    weights = tl.load(call.weights + routes, routes >= 0, 0.0)[:, None]
    for part in tl.static_range(len(totals)):
        if S.width % S.columns == 0 or (first + part) * SIDE < S.width:
            place = (block, first + part, first_z_row, num_rows)
            products += _finish_act_grad(call, operands, totals[part], weights, place, S)
    lines = block.to(tl.int64) * SIDE + tl.arange(0, SIDE)
    tl.store(call.dweight_parts + lines * S.num_dweight_parts + column, products)


@triton.jit
def _finish_act_grad(
    call: tl.tuple,
    operands: tl.tuple,
    total: tl.tensor,
    weights: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """For one tile of da. Returns each row's sum of da * a."""
    block, tile, first_z_row, num_rows = place
    A: tl.constexpr = S.activation
    dtype: tl.constexpr = call.x.dtype.element_ty
    across: tl.constexpr = (S.width + SIDE - 1) // SIDE
    more, parts = operands[3], split_columns(total, S.epilogue)
    products = tl.zeros((SIDE,), tl.float32)
    one, two = (), ()  # type: tuple, tuple
    for step in tl.static_range(len(parts)):
        gate, up, mask = load_z(call.z, first_z_row, num_rows, tile * SIDE + step * S.epilogue, S)
        terms = terms_of(gate.to(tl.float32), up.to(tl.float32), A)
        da, a = tl.where(mask, parts[step], 0.0), activate(terms, A)
        products += tl.sum(da * a, 1)
        dgate, dup = activation_grad(da * weights, terms, A)
        weighted_a = narrow(a * weights, dtype)
        cast_by_columns(more.weighted_a, block * across + tile, step * S.epilogue, weighted_a)
        dgate, dup = _kept(dgate, dtype), _kept(dup, dtype)
        if not A.interleaved:
            one, two = one + (dgate,), two + (dup,)  # noqa: RUF005  Triton cannot unpack.
        elif step < len(parts) // 2:
            one += (tl.join(dgate, dup).reshape(SIDE, 2 * S.epilogue),)
        else:
            two += (tl.join(dgate, dup).reshape(SIDE, 2 * S.epilogue),)
    if A.interleaved:
        _store_dz(operands, block, 0, 2 * tile, one, S)
        if (2 * tile + 1) * SIDE < S.z_width:
            _store_dz(operands, block, 0, 2 * tile + 1, two, S)
    else:
        _store_dz(operands, block, 0, tile, one, S)
        if A.gated:
            _store_dz(operands, block, 1, tile, two, S)
    return products


@triton.jit
def _store_dz(
    operands: tl.tuple,
    block: tl.tensor,
    half: tl.constexpr,
    tile: tl.tensor,
    pieces: tl.tuple,
    S: tl.constexpr,
) -> None:
    """A bias's gradient also needs dz as it is."""
    _, _, out, more = operands
    halves: tl.constexpr = S.activation.halves
    index = (block * halves + half) * ((S.z_width // halves + SIDE - 1) // SIDE) + tile
    cast_by_rows(more.by_rows, index, pieces)
    for step in tl.static_range(len(pieces)):
        cast_by_columns(more.by_columns, index, step * pieces[0].shape[1], pieces[step])
        if out is not None:
            start = tile * SIDE + step * pieces[0].shape[1]
            store_tile(out, S.out, block, half, 0, start, pieces[step].to(tl.float32), False)


@triton.jit
def _weight_grad(
    call: tl.tuple,
    operands: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    expert: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A step sums one block's rows, so each of its outputs and inputs has a scale of its own."""
    left, _, out, more = operands
    first_block, num_rows = read_expert(call.routing, expert)
    tiles_a_half: tl.constexpr = (S.out.height + SIDE - 1) // SIDE
    half, top = row // tiles_a_half, row % tiles_a_half * SIDE
    lines = tl.arange(0, SIDE)
    end = first_block + tl.cdiv(num_rows, SIDE)
    if num_rows > 0:
        for index in range(S.span):
            first = (column * S.span + index) * (S.columns // SIDE)
            last = tl.minimum(first + 1, S.right.across - 1)
            if S.accumulate:
                prefetch_tile(out, S.out, expert, half, top, first * SIDE)
            total, second = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
            # As in BF16, this loop takes the kernel's depth.
            for block in range(first_block, end):
                ahead = tl.minimum(block + _AHEAD, end - 1)
                prefetch_scales(more.left, ahead * S.left.across + row)
                for part in tl.static_range(S.columns // SIDE):
                    prefetch_scales(more.right, ahead * S.right.across + (last if part else first))
                own, other = block * S.left.across + row, block * S.right.across
                outputs = load_values(left, S.left, own)
                scales = tl.load(scales_of(more.left, own) + lines)[:, None]
                total = _add_block(total, outputs, scales, operands, other + first, S)
                if S.columns > SIDE:
                    second = _add_block(second, outputs, scales, operands, other + last, S)
            store_parts(out, expert, half, top, first * SIDE, total, S)
            if S.columns > SIDE:
                store_parts(out, expert, half, top, first * SIDE + SIDE, second, S)
    elif not S.accumulate:
        store_zeros(out, expert, half, top, column, S)


@triton.jit
def _add_block(
    total: tl.tensor,
    outputs: tl.tensor,
    scales: tl.tensor,
    operands: tl.tuple,
    tile: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    _, right, _, more = operands
    by_column = tl.load(scales_of(more.right, tile) + tl.arange(0, SIDE))[None, :]
    product = tl.dot(outputs, load_values(right, S.right, tile).T)
    return _add_scaled(total, product * scales.to(tl.float32), by_column.to(tl.float32))
