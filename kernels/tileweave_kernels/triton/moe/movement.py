"""The ops that only move rows: from tokens to experts, and back. Names are as in `matmuls`."""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import narrow
from tileweave_kernels.triton.moe.matmuls import read_routes, tokens_of
from tileweave_kernels.triton.moe.operands import within


@triton.jit
def dispatch(
    rows: tl.tuple, source: tl.tensor, target: tl.tensor, block: tl.tensor, S: tl.constexpr
) -> None:
    """Copies the tokens of a block into a row buffer, with zeros for padding."""
    for offset in range(0, S.block_rows, S.rows):
        first_row = block * S.block_rows + offset
        tokens = tokens_of(read_routes(rows.row_route, first_row, S.rows), S)[:, None]
        lines = first_row.to(tl.int64) + tl.arange(0, S.rows)[:, None]
        for first in range(0, S.hidden, S.columns):
            columns = first + tl.arange(0, S.columns)[None, :]
            inside = within(columns, S.hidden, S.columns)
            pointers = source + tokens.to(tl.int64) * S.hidden + columns
            values = tl.load(pointers, (tokens >= 0) & inside, 0.0)
            tl.store(target + lines * S.hidden + columns, values, inside)


@triton.jit
def combine(
    call: tl.tuple, rows: tl.tuple, num_tokens: tl.tensor, run: tl.tensor, S: tl.constexpr
) -> None:
    """Sums each token's rows in slot order: weighted in the forward, plain in the backward."""
    tokens = run * S.rows + tl.arange(0, S.rows)[:, None]
    present = tokens < num_tokens
    sources = ()  # type: tuple
    weights = ()  # type: tuple
    for slot in tl.static_range(S.top_k):
        routes = tokens * S.top_k + slot
        sources += (tl.load(rows.route_row + routes, present, 0) - 1,)
        if call.dweights is None:
            weights += (tl.load(call.weights + routes, sources[slot] >= 0, 0.0),)
    for first in range(0, S.hidden, S.columns):
        columns = first + tl.arange(0, S.columns)[None, :]
        inside = within(columns, S.hidden, S.columns)
        total = tl.zeros((S.rows, S.columns), tl.float32)
        for slot in tl.static_range(S.top_k):
            pointers = call.out_rows + sources[slot].to(tl.int64) * S.hidden + columns
            values = tl.load(pointers, (sources[slot] >= 0) & inside, 0.0).to(tl.float32)
            if call.dweights is None:
                total = tl.fma(values, weights[slot], total)
            else:
                total += values
        pointers = call.out + tokens.to(tl.int64) * S.hidden + columns
        tl.store(pointers, narrow(total, call.out.dtype.element_ty), present & inside)
    if call.dweights is not None:
        _sum_dweight_parts(call, rows, num_tokens, run, S)


@triton.jit
def _sum_dweight_parts(
    call: tl.tuple, rows: tl.tuple, num_tokens: tl.tensor, run: tl.tensor, S: tl.constexpr
) -> None:
    offsets = tl.arange(0, triton.next_power_of_2(S.rows * S.top_k))
    routes = run * (S.rows * S.top_k) + offsets
    present = (offsets < S.rows * S.top_k) & (routes < num_tokens * S.top_k)
    sources = tl.load(rows.route_row + routes, present, 0) - 1
    parts = call.dweight_parts + sources.to(tl.int64) * S.num_dweight_parts
    total = tl.zeros(offsets.shape, tl.float32)
    for part in tl.range(S.num_dweight_parts, loop_unroll_factor=8):
        total += tl.load(parts + part, sources >= 0, 0.0)
    tl.store(call.dweights + routes, total, present)
