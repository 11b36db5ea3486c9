"""Turns the group's counts into the tables that bind a plan to a call.

The segment table is int32 [block, peer, side, 4]. On side `SENT` this rank is the source and the
block is the peer's; on side `RECEIVED` it is the other way round. An entry holds the segment's
first row on the source, its first line in the block, its length, and its first row on the owner
without padding. A source pads each expert's rows to a multiple of `SOURCE_ROWS`.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.moe.routing import SOURCE_ROWS

SENT, RECEIVED = tl.constexpr(0), tl.constexpr(1)
AT_ONCE = tl.constexpr(32)
ROWS_AT_ONCE = tl.constexpr(128)


@triton.jit
def read_segment(
    table: tl.tensor, block: tl.tensor, peer: tl.tensor, SIDE: tl.constexpr, G: tl.constexpr
) -> tuple:
    entry = table + 4 * (2 * (block * G.num_ranks + peer) + SIDE)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def _arriving(counts: tl.tensor, owner: tl.tensor, G: tl.constexpr) -> tuple:
    """The rows of each source for each of `owner`'s experts, and the sources' ranks."""
    sources = tl.arange(0, triton.next_power_of_2(G.num_ranks))[:, None]
    experts = tl.arange(0, triton.next_power_of_2(G.num_experts))[None, :]
    inside = (sources < G.num_ranks) & (experts < G.num_experts)
    pointers = counts + (sources * G.num_ranks + owner) * G.num_experts + experts
    return tl.load(pointers, inside, 0), sources


@triton.jit
def _starts(lengths: tl.tensor) -> tl.tensor:
    return (tl.cumsum(lengths) - lengths)[None, :]


@triton.jit(do_not_specialize=["rank", "num_blocks"])
def fill_segments(
    counts: tl.tensor, table: tl.tensor, rank: tl.tensor, num_blocks: tl.tensor, G: tl.constexpr
) -> None:
    """One program for each run of `AT_ONCE` blocks, peer and side."""
    run, side = tl.program_id(0) // (2 * G.num_ranks), tl.program_id(0) % 2
    peer = tl.program_id(0) // 2 % G.num_ranks
    source, owner = tl.where(side == SENT, rank, peer), tl.where(side == SENT, peer, rank)
    arriving, sources = _arriving(counts, owner, G)
    totals, own = tl.sum(arriving, 0), tl.sum(tl.where(sources == source, arriving, 0), 0)
    before = tl.sum(tl.where(sources < source, arriving, 0), 0)[None, :]

    E: tl.constexpr = G.num_ranks * G.num_experts
    experts = tl.arange(0, triton.next_power_of_2(E))
    earlier = tl.load(counts + source * E + experts, experts < owner * G.num_experts, 0)
    first_sent = tl.sum(tl.cdiv(earlier, SOURCE_ROWS)) + _starts(tl.cdiv(own, SOURCE_ROWS))

    # Row numbers from here on count from the start of each expert; one column has the block.
    blocks = run * AT_ONCE + tl.arange(0, AT_ONCE)
    top = (blocks[:, None] - _starts(tl.cdiv(totals, G.block_rows))) * G.block_rows
    start, stop = tl.maximum(top, before), tl.minimum(top + G.block_rows, before + own[None, :])
    fields = (
        first_sent * SOURCE_ROWS + start - before,
        start - top,
        stop - start,
        _starts(totals) + start,
    )
    entries = table + 4 * (2 * (blocks * G.num_ranks + peer) + side)
    for index in tl.static_range(4):
        value = tl.sum(tl.where(start < stop, fields[index], 0), 1)
        tl.store(entries + index, value, blocks < num_blocks)


@triton.jit(do_not_specialize=["rank", "num_rows"])
def fill_row_experts(
    counts: tl.tensor, ids: tl.tensor, rank: tl.tensor, num_rows: tl.tensor, G: tl.constexpr
) -> None:
    """The local expert of each row that this rank receives, and -1 after the last."""
    arriving, _ = _arriving(counts, rank, G)
    totals = tl.sum(arriving, 0)
    rows = tl.program_id(0) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    experts = tl.sum((rows[:, None] >= tl.cumsum(totals)[None, :]).to(tl.int32), 1)
    tl.store(ids + rows, tl.where(rows < tl.sum(totals), experts, -1), rows < num_rows)
