"""The tasks that move rows between ranks.

`owner` and `source` are the `Call`s of this rank's two roles, and `own` and `sent` the sections of
their routing tables. `S` is a `Stage` of the source's shape.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.moe.operands import within
from tileweave_kernels.triton.moe.routing import read_block
from tileweave_kernels.triton.moe.segments import RECEIVED, SENT, read_segment
from tileweave_kernels.triton.moe.signals import on_rank


@triton.jit
def _copy_rows(
    source: tl.tensor,
    source_rows: tl.tensor,
    target: tl.tensor,
    target_rows: tl.tensor,
    present: tl.tensor,
    S: tl.constexpr,
) -> None:
    source += source_rows.to(tl.int64)[:, None] * S.hidden
    target += target_rows.to(tl.int64)[:, None] * S.hidden
    for first in range(0, S.hidden, S.columns):
        columns = first + tl.arange(0, S.columns)[None, :]
        mask = present[:, None] & within(columns, S.hidden, S.columns)
        tl.store(target + columns, tl.load(source + columns, mask), mask)


@triton.jit
def fill_rows(
    target: tl.tensor, start: tl.tensor, stop: tl.tensor, VALUE: tl.constexpr, S: tl.constexpr
) -> None:
    values = tl.full((S.rows, S.columns), VALUE, tl.float32).to(target.dtype.element_ty)
    for top in range(start, stop, S.rows):
        rows = top + tl.arange(0, S.rows)[:, None]
        for first in range(0, S.hidden, S.columns):
            columns = first + tl.arange(0, S.columns)[None, :]
            mask = (rows < stop) & within(columns, S.hidden, S.columns)
            tl.store(target + rows.to(tl.int64) * S.hidden + columns, values, mask)


@triton.jit
def send(
    owner: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    own: tl.tuple,
    sent: tl.tuple,
    block: tl.tensor,
    peer: tl.tensor,
    rank: tl.tensor,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """dispatch and redispatch: gathers a segment's tokens into the owner's block."""
    GRADIENTS: tl.constexpr = S.op == "dispatch" and G.backward
    home = owner.dy_rows if GRADIENTS else owner.x_rows
    if G.pulls:
        first, line, length, row = read_segment(peers.segments, block, peer, RECEIVED, G)
        tokens = on_rank(peers.published_dy if GRADIENTS else peers.published_x, peers, peer)
        weights = on_rank(peers.published_weights, peers, peer)
        row_route = on_rank(peers.published_routes, peers, peer)
        target, row_weights = home, owner.weights
    else:
        first, line, length, row = read_segment(peers.segments, block, peer, SENT, G)
        tokens, weights, row_route = (
            source.dy if GRADIENTS else source.x,
            source.weights,
            sent.row_route,
        )
        target, row_weights = on_rank(home, peers, peer), on_rank(owner.weights, peers, peer)
    top = block * S.block_rows
    for offset in range(0, length, S.rows):
        lines = offset + tl.arange(0, S.rows)
        present = lines < length
        routes = tl.load(row_route + first + lines, present, 1) - 1
        _copy_rows(tokens, routes // S.top_k, target, top + line + lines, present, S)
        if GRADIENTS:
            tl.store(row_weights + row + lines, tl.load(weights + routes, present), present)
    # A weight gradient sums over whole steps of rows, so an earlier call's NaN must not stay there.
    _, _, num_rows = read_block(own.blocks, block)
    if (peer == rank) & (num_rows > 0):
        fill_rows(home, top + num_rows, top + S.block_rows, 0.0, S)


@triton.jit
def send_home(
    owner: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    block: tl.tensor,
    peer: tl.tensor,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """combine: pushes a segment's results to its source."""
    first, line, length, _ = read_segment(peers.segments, block, peer, RECEIVED, G)
    returned = on_rank(source.out_rows, peers, peer)
    for offset in range(0, length, S.rows):
        lines = offset + tl.arange(0, S.rows)
        present, rows = lines < length, block * S.block_rows + line + lines
        _copy_rows(owner.out_rows, rows, returned, first + lines, present, S)
        if G.backward:
            parts = owner.dweight_parts + rows.to(tl.int64) * S.num_dweight_parts
            total = tl.zeros((S.rows,), tl.float32)
            for part in range(S.num_dweight_parts):
                total += tl.load(parts + part, present, 0.0)
            tl.store(on_rank(source.dweight_parts, peers, peer) + first + lines, total, present)


@triton.jit
def publish(
    source: tl.tuple,
    peers: tl.tuple,
    sent: tl.tuple,
    num_tokens: tl.tensor,
    run: tl.tensor,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Copies a run of tokens, and their routes, to where peers can read them."""
    tokens = run * S.rows + tl.arange(0, S.rows)
    present = tokens < num_tokens
    _copy_rows(source.x, tokens, peers.published_x, tokens, present, S)
    if G.backward:
        _copy_rows(source.dy, tokens, peers.published_dy, tokens, present, S)
    for slot in range(S.top_k):
        routes = tokens * S.top_k + slot
        rows = tl.load(sent.route_row + routes, present, 0) - 1
        tl.store(peers.published_routes + rows, routes + 1, rows >= 0)
        if G.backward:
            weights = tl.load(source.weights + routes, present)
            tl.store(peers.published_weights + routes, weights, present)
