"""The matmul ops, each as the function that computes one task.

`call` is a `binding.Call`, `rows` the `routing.Sections` of its table, `S` a `Stage`, and
`left`, `right` and `out` the op's operands, with a `binding.Added` for its bias and LoRA.
A task covers `S.span` tiles side by side, in one loop
whose loads run on from one tile into the next. Padding rows of dz and of the weighted activation
are zero, so the weight gradients need no mask.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import dot, narrow, prefetch
from tileweave_kernels.triton.moe.activation import activate, activation_grad, terms_of
from tileweave_kernels.triton.moe.operands import (
    Operand,
    load_rows,
    load_tile,
    prefetch_tile,
    split_columns,
    store_tile,
    within,
)
from tileweave_kernels.triton.moe.routing import read_block, read_expert


@triton.jit
def read_routes(row_route: tl.tensor, first_row: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The routes of a run of rows. Padding gives -1."""
    return tl.load(row_route + first_row + tl.arange(0, COUNT)) - 1


@triton.jit
def tokens_of(routes: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return ((routes + S.top_k).to(tl.uint32) // S.top_k).to(tl.int32) - 1


@triton.jit
def _add_product(
    total: tl.tensor,
    left: Operand,
    right: Operand,
    place: tl.tuple,
    L: tl.constexpr,
    R: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    tokens, block, expert, column = place
    steps_a_half: tl.constexpr = (L.width + L.tile_columns - 1) // L.tile_columns
    for step in tl.range(L.halves * steps_a_half, num_stages=S.stages):
        half = step // steps_a_half if L.halves == 2 else 0
        inner = (step - half * steps_a_half) * L.tile_columns
        inputs = load_rows(left, L, tokens, block, half, 0, inner)
        if S.transposes:
            weights = load_tile(right, R, expert, 0, column, inner).T
        else:
            weights = load_tile(right, R, expert, half, inner, column)
        total = dot(inputs, weights, total, S.precision)
    return total


@triton.jit
def _block_product(
    left: Operand,
    right: Operand,
    added: tl.tuple,
    tokens: tl.tensor,
    block: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """A block's rows times a tile's worth of its expert's weights, and what is added to that."""
    total = tl.zeros((S.block_rows, S.columns), tl.float32)
    place = (tokens, block, expert, column)
    if S.transposes and S.bias is not None:
        total += load_tile(added.bias, S.bias, expert, 0, column, 0).T
    total = _add_product(total, left, right, place, S.left, S.right, S)
    if S.low is not None:
        total = _add_product(total, added.low, added.factor, place, S.low, S.factor, S)
    return total


@triton.jit
def store_parts(
    out: Operand,
    matrix: tl.tensor,
    half: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    total: tl.tensor,
    S: tl.constexpr,
) -> None:
    parts = split_columns(total, S.out.tile_columns)
    for index in tl.static_range(len(parts)):
        first = column + index * S.out.tile_columns
        store_tile(out, S.out, matrix, half, row, first, parts[index], S.accumulate)


@triton.jit
def locate_z(
    z: tl.tensor, first_row: tl.tensor, num_rows: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tuple:
    """The gate's pointers and the mask of one epilogue step. The up half is `S.width` further,
    also where W1 and dz interleave the two."""
    rows = tl.arange(0, S.block_rows)[:, None]
    columns = column + tl.arange(0, S.epilogue)[None, :]
    pointers = z + first_row.to(tl.int64) * S.z_width + (rows * S.z_width + columns)
    return pointers, (rows < num_rows) & within(columns, S.width, S.reach)


@triton.jit
def load_z(
    z: tl.tensor, first_row: tl.tensor, num_rows: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tuple:
    pointers, mask = locate_z(z, first_row, num_rows, column, S)
    gate = tl.load(pointers, mask, 0.0)
    return gate, tl.load(pointers + S.width, mask, 0.0) if S.activation.gated else gate, mask


@triton.jit
def up_proj(
    call: tl.tuple,
    rows: tl.tuple,
    operands: tl.tuple,
    block: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """z = x · W1ᵀ and its activation. A tile holds the same columns of the gate and of the up."""
    left, right, out, added = operands
    A: tl.constexpr = S.activation
    stride: tl.constexpr = A.arity // A.halves
    steps: tl.constexpr = S.reach // S.epilogue
    expert, first_z_row, num_rows = read_block(rows.blocks, block)
    num_kept = tl.minimum(num_rows, call.z_rows)
    tokens = tokens_of(read_routes(rows.row_route, block * S.block_rows, S.block_rows), S)
    for tile in tl.range(S.span, num_stages=S.stages, flatten=S.span > 1):
        first = (column * S.span + tile) * S.reach
        total = _block_product(left, right, added, tokens, block, expert, first * stride, S)
        parts = split_columns(total, S.epilogue * stride)
        for index in tl.static_range(steps):
            start = first + index * S.epilogue
            if A.interleaved:
                gate, up = parts[index].reshape(S.block_rows, S.epilogue, 2).split()
            else:
                gate, up = parts[index], parts[len(parts) - steps + index]
            gate, up = narrow(gate, call.x.dtype.element_ty), narrow(up, call.x.dtype.element_ty)
            pointers, mask = locate_z(call.z, first_z_row, num_kept, start, S)
            tl.store(pointers, gate, mask)
            if A.gated:
                tl.store(pointers + S.width, up, mask)
            a = activate(terms_of(gate.to(tl.float32), up.to(tl.float32), A), A)
            store_tile(out, S.out, block, 0, 0, start, a, False)


@triton.jit
def project(
    rows: tl.tuple, operands: tl.tuple, block: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> None:
    """down_proj, y rows = a · W2ᵀ; gate_grad, dx rows = dz · W1; and LoRA's like products."""
    left, right, out, added = operands
    expert, _, _ = read_block(rows.blocks, block)
    tokens = None
    if S.left.access == "gather":
        tokens = tokens_of(read_routes(rows.row_route, block * S.block_rows, S.block_rows), S)
    for tile in tl.range(S.span, num_stages=S.stages, flatten=S.span > 1):
        first = (column * S.span + tile) * S.columns
        total = _block_product(left, right, added, tokens, block, expert, first, S)
        store_parts(out, block, 0, 0, first, total if S.scale == 1 else total * S.scale, S)


@triton.jit
def prefetch_z(
    z: tl.tensor, first_row: tl.tensor, num_rows: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> None:
    lines: tl.constexpr = (S.columns + 63) // 64
    rows = first_row + tl.minimum(tl.arange(0, S.block_rows), num_rows - 1)[:, None]
    columns = tl.minimum(column + 64 * tl.arange(0, lines), S.width - 1)[None, :]
    pointers = z + rows.to(tl.int64) * S.z_width + columns
    prefetch(pointers)
    if S.activation.gated:
        prefetch(pointers + S.width)


@triton.jit
def bias_products(
    dy: Operand, bias: Operand, place: tl.tuple, V: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """One task's share of dy · bias, for each row."""
    tokens, block, expert, column = place
    total = tl.zeros((S.block_rows, S.depth), tl.float32)
    for first in range(column * S.depth, S.hidden, S.num_dweight_parts * S.depth):
        values = load_rows(dy, V, tokens, block, 0, 0, first).to(tl.float32)
        total += values * load_tile(bias, S.bias, expert, 0, first, 0).T.to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def act_grad(
    call: tl.tuple,
    rows: tl.tuple,
    operands: tl.tuple,
    block: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """da = dy · W2, and from it and z: dz, the weighted a, and a part of the routing gradient."""
    left, right, out, added = operands
    A: tl.constexpr = S.activation
    expert, first_z_row, num_rows = read_block(rows.blocks, block)
    routes = read_routes(rows.row_route, block * S.block_rows, S.block_rows)
    first = column * S.columns
    prefetch_z(call.z, first_z_row, num_rows, first, S)
    weights = tl.load(call.weights + routes, routes >= 0, 0.0)[:, None]
    tokens = tokens_of(routes, S)
    products = tl.zeros((S.block_rows,), tl.float32)
    if S.bias is not None:
        products = bias_products(left, added.bias, (tokens, block, expert, column), S.left, S)
    total = _block_product(left, right, added, tokens, block, expert, first, S)

    # Each step of the epilogue starts the next one's loads.
    ahead = load_z(call.z, first_z_row, num_rows, first, S)
    parts = split_columns(total, S.epilogue)
    lines = block.to(tl.int64) * S.block_rows + tl.arange(0, S.block_rows)
    for index in tl.static_range(len(parts)):
        start = first + index * S.epilogue
        gate, up, mask = ahead
        gate, up = gate.to(tl.float32), up.to(tl.float32)
        if index + 1 < len(parts):
            ahead = load_z(call.z, first_z_row, num_rows, start + S.epilogue, S)
        terms = terms_of(gate, up, A)
        da = tl.where(mask, parts[index], 0.0)
        products += tl.sum(da * activate(terms, A), 1)
        dgate, dup = activation_grad(da * weights, terms, A)
        if A.interleaved:
            dz = tl.join(dgate, dup).reshape(S.block_rows, 2 * S.epilogue)
            store_tile(out, S.out, block, 0, 0, 2 * start, dz, False)
        else:
            store_tile(out, S.out, block, 0, 0, start, dgate, False)
            if A.gated:
                store_tile(out, S.out, block, 1, 0, start, dup, False)
        columns = start + tl.arange(0, S.epilogue)[None, :]
        weighted_a = narrow(activate(terms, A) * weights, call.weighted_a.dtype.element_ty)
        inside = within(columns, S.width, S.reach)
        tl.store(call.weighted_a + lines[:, None] * S.width + columns, weighted_a, inside)
    tl.store(call.dweight_parts + lines * S.num_dweight_parts + column, products)


@triton.jit
def _bias_inputs(call: tl.tuple, routes: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A bias's input in every column: 1, or where the routing weight comes after it, that."""
    inputs = tl.full((S.depth, S.columns), 1, tl.float32)
    if S.op == "bias2_grad":
        inputs *= tl.load(call.weights + routes, routes >= 0, 0.0)[:, None]
    return narrow(inputs, call.x.dtype.element_ty)


@triton.jit
def weight_grad(
    call: tl.tuple,
    rows: tl.tuple,
    operands: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    expert: tl.tensor,
    S: tl.constexpr,
) -> None:
    """dW1 = dzᵀ · x, dW2 = dyᵀ · weighted a, and the like, over one expert's rows."""
    left, right, out, _ = operands
    first_block, num_rows = read_expert(call.routing, expert)
    tiles_a_half: tl.constexpr = (S.out.height + S.out.tile_rows - 1) // S.out.tile_rows
    half, top = row // tiles_a_half, row % tiles_a_half * S.out.tile_rows
    first_row, num_steps = first_block * S.block_rows, tl.cdiv(num_rows, S.depth)
    if num_steps > 0:
        # These loops take the kernel's depth. With one of their own, they would stage the routes
        # and the gradient that is added to, which does not fit.
        for tile in tl.range(S.span, flatten=S.span > 1 and not S.accumulate):
            first = (column * S.span + tile) * S.columns
            if S.accumulate:
                prefetch_tile(out, S.out, expert, half, top, first)
            total = tl.zeros((S.out.tile_rows, S.columns), tl.float32)
            # Routes are read a step ahead, or the gather that needs them could not run ahead.
            row_route = rows.row_route + tl.arange(0, S.depth)
            routes = tl.load(row_route + first_row)
            for step in range(num_steps):
                current = routes - 1
                tokens = tokens_of(current, S)
                start = first_row + step * S.depth
                routes = tl.load(row_route + start + S.depth)
                block, line = start // S.block_rows, start % S.block_rows
                outputs = load_rows(left, S.left, tokens, block, half, line, top)
                if S.right is None:
                    inputs = _bias_inputs(call, current, S)
                else:
                    inputs = load_rows(right, S.right, tokens, block, 0, line, first)
                total = dot(outputs.T, inputs, total, S.precision)
            store_parts(out, expert, half, top, first, total, S)
    elif not S.accumulate:
        store_zeros(out, expert, half, top, column, S)


@triton.jit
def store_zeros(
    out: Operand,
    expert: tl.tensor,
    half: tl.tensor,
    top: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A task's part of an idle expert's gradient."""
    zeros = tl.zeros((S.out.tile_rows, S.out.tile_columns), tl.float32)
    for offset in range(0, S.span * S.columns, S.out.tile_columns):
        start = column * S.span * S.columns + offset
        store_tile(out, S.out, expert, half, top, start, zeros, False)
