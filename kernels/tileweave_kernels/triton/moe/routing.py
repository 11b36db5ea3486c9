"""Sorts routes by expert on the device: a stable counting sort, with no atomics and no host read.
Rows that come sorted need only their counts.

Route t·K + k is slot k of token t. Each expert's routes fill whole blocks of rows, the last one
padded. Row buffers keep block b at row b·block_rows; only z is packed without padding.

The table is int32, and zero wherever nothing is written:

    header     the number of blocks in use, block_rows
    experts    for each expert: its first block, its number of rows
    route_row  for each route: its row + 1
    row_route  for each row: its route + 1; then a spare block, for loops that read ahead
    blocks     for each block: its expert, its first row of z, its number of rows
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweave_kernels.common.moe import bad_expert_id
from tileweave_kernels.common.sorted_rows import SortedRows, bad_counts
from tileweave_kernels.common.status import DeferredError
from tileweave_kernels.triton.device import report
from tileweave_kernels.triton.relaunch import launch, signature
from tileweave_kernels.triton.tile_table import BLOCK_ROWS
from tileweave_plan.sizes import ceil_div

_MOST_ROWS = tl.constexpr(max(BLOCK_ROWS))
_CHUNK = tl.constexpr(128)
_EXPERTS_AT_ONCE = tl.constexpr(32)
_CHUNKS_AT_ONCE = tl.constexpr(1024)
_ROWS_AT_ONCE = tl.constexpr(1024)
_BAD_ID = DeferredError(lambda details: bad_expert_id(*details[:2]))
_BAD_COUNTS = DeferredError(lambda details: bad_counts(*details[:3]))


def routing_size(num_routes: int, num_experts: int) -> int:
    """Enough for any block size, so that it follows from the shapes alone."""
    num_rows = num_routes + (num_experts + 1) * max(BLOCK_ROWS)
    num_blocks = num_routes // min(BLOCK_ROWS) + num_experts
    return 2 + 2 * num_experts + num_routes + num_rows + 3 * num_blocks


def new_table(like: Tensor, num_routes: int, num_experts: int) -> Tensor:
    return like.new_zeros(routing_size(num_routes, num_experts), dtype=torch.int32)


def build_routing(
    topk_ids: Tensor,
    num_experts: int,
    block_rows: int,
    record: Tensor | None = None,
    table: Tensor | None = None,
) -> Tensor:
    """A bad id gets no row. It is reported: to the host, or else in slot 1 of `record`."""
    num_routes = topk_ids.numel()
    table = new_table(topk_ids, num_routes, num_experts) if table is None else table
    if num_routes:
        num_chunks = ceil_div(num_routes, _CHUNK.value)
        counts = table.new_empty((num_experts, num_chunks))
        record = _BAD_ID.record(table.device) if record is None else record
        key = (table.device, signature(topk_ids), num_experts, block_rows)
        launch(_count, num_chunks, key, topk_ids, counts, record, num_routes, num_experts)
        launch(_scan, num_experts, key, counts, table, num_chunks)
        arguments = (topk_ids, counts, table, num_routes, num_experts, block_rows)
        launch(_place, num_chunks + num_experts, key, *arguments, num_warps=8)
    return table


def routing_of_sorted(rows: SortedRows, num_experts: int, block_rows: int) -> Tensor:
    """Bad counts on the device give no expert a row, and are reported."""
    counts, num_rows, reverse, device = rows
    table = torch.zeros(routing_size(num_rows, num_experts), dtype=torch.int32, device=device)
    if counts.device != device:
        counts = rows.host_counts()
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            # A captured copy would read the host's memory again in each replay.
            counts = torch.stack([table.new_full((), count) for count in counts.tolist()])
        counts = counts.to(device, torch.int64, non_blocking=True)
    key, shape = (
        (device, signature(counts), num_experts, block_rows, reverse),
        (num_experts, reverse),
    )
    launch(_take_counts, 1, key, counts, table, _BAD_COUNTS.record(device), num_rows, *shape)
    launch(_place_sorted, num_experts, key, table, num_rows, *shape, block_rows)
    return table


def rows_per_expert(table: Tensor, num_experts: int) -> Tensor:
    return table[3 : 2 + 2 * num_experts : 2]


def row_routes(table: Tensor, num_routes: int, num_experts: int) -> Tensor:
    """The route of each row that is not padding. It reads from the device."""
    entries = table[2 + 2 * num_experts + num_routes :][
        : num_routes + num_experts * max(BLOCK_ROWS)
    ]
    return entries[entries > 0] - 1


class Sections(NamedTuple):
    route_row: tl.tensor
    row_route: tl.tensor
    blocks: tl.tensor


@triton.jit
def sections(table: tl.tensor, num_routes: tl.tensor, NUM_EXPERTS: tl.constexpr) -> tuple:
    route_row = table + 2 + 2 * NUM_EXPERTS
    row_route = route_row + num_routes
    return Sections(route_row, row_route, row_route + num_routes + (NUM_EXPERTS + 1) * _MOST_ROWS)


@triton.jit
def read_header(table: tl.tensor) -> tuple:
    return tl.load(table), tl.load(table + 1)


@triton.jit
def read_expert(table: tl.tensor, expert: tl.tensor) -> tuple:
    return tl.load(table + 2 + 2 * expert), tl.load(table + 3 + 2 * expert)


@triton.jit
def read_block(blocks: tl.tensor, block: tl.tensor) -> tuple:
    entry = blocks + 3 * block
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _chunk_ids(topk_ids: tl.tensor, chunk: tl.tensor, num_routes: tl.tensor) -> tuple:
    routes = chunk * _CHUNK + tl.arange(0, _CHUNK)
    return routes, tl.load(topk_ids + routes, routes < num_routes, -1)


@triton.jit(do_not_specialize=["num_routes"])
def _count(
    topk_ids: tl.tensor,
    counts: tl.tensor,
    record: tl.tensor,
    num_routes: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
) -> None:
    """counts[expert, chunk] = how many of the chunk's routes name the expert."""
    chunk = tl.program_id(0)
    _, ids = _chunk_ids(topk_ids, chunk, num_routes)
    lowest, highest = tl.min(ids), tl.max(ids)
    if lowest < -1 or highest >= NUM_EXPERTS:
        report(record, (tl.where(lowest < -1, lowest, highest), NUM_EXPERTS))
    for first in range(0, NUM_EXPERTS, _EXPERTS_AT_ONCE):
        experts = first + tl.arange(0, _EXPERTS_AT_ONCE)
        found = tl.sum((experts[:, None] == ids[None, :]).to(tl.int32), 1)
        offsets = experts.to(tl.int64) * tl.num_programs(0) + chunk
        tl.store(counts + offsets, found, experts < NUM_EXPERTS)


@triton.jit(do_not_specialize=["num_chunks"])
def _scan(counts: tl.tensor, table: tl.tensor, num_chunks: tl.tensor) -> None:
    """Turns each count into the number of the expert's routes in earlier chunks."""
    expert = tl.program_id(0)
    counts += expert.to(tl.int64) * num_chunks
    total = 0
    for first in range(0, num_chunks, _CHUNKS_AT_ONCE):
        chunks = first + tl.arange(0, _CHUNKS_AT_ONCE)
        found = tl.load(counts + chunks, chunks < num_chunks, 0)
        tl.store(counts + chunks, total + tl.cumsum(found) - found, chunks < num_chunks)
        total += tl.sum(found)
    tl.store(table + 3 + 2 * expert, total)


@triton.jit
def _rows_before(
    table: tl.tensor, ids: tl.tensor, NUM_EXPERTS: tl.constexpr, MULTIPLE: tl.constexpr
) -> tl.tensor:
    """The rows of the experts below each of `ids`, every expert's rounded up to `MULTIPLE`."""
    total = tl.zeros(ids.shape, tl.int32)
    for first in range(0, NUM_EXPERTS, _EXPERTS_AT_ONCE):
        experts = first + tl.arange(0, _EXPERTS_AT_ONCE)
        rows = tl.load(table + 3 + 2 * experts, experts < NUM_EXPERTS, 0)
        rows = tl.cdiv(rows, MULTIPLE) * MULTIPLE
        total += tl.sum(tl.where(experts[None, :] < ids[:, None], rows[None, :], 0), 1)
    return total


@triton.jit(do_not_specialize=["num_routes"])
def _place(
    topk_ids: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    num_routes: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program a chunk gives its routes their rows; one an expert describes its blocks."""
    route_row, row_route, blocks = sections(table, num_routes, NUM_EXPERTS)
    chunk, num_chunks = tl.program_id(0), tl.num_programs(0) - NUM_EXPERTS
    if chunk < num_chunks:
        routes, ids = _chunk_ids(topk_ids, chunk, num_routes)
        routed = (ids >= 0) & (ids < NUM_EXPERTS)
        ids = tl.where(routed, ids, -1).to(tl.int32)
        earlier = (ids[:, None] == ids[None, :]) & (routes[None, :] < routes[:, None])
        rows = _rows_before(table, ids, NUM_EXPERTS, ROWS) + tl.sum(earlier.to(tl.int32), 1)
        rows += tl.load(counts + ids.to(tl.int64) * num_chunks + chunk, routed, 0)
        tl.store(route_row + routes, rows + 1, routed)
        tl.store(row_route + rows, routes + 1, routed)
    else:
        _describe_blocks(table, blocks, chunk - num_chunks, NUM_EXPERTS, ROWS)


@triton.jit(do_not_specialize=["num_rows"])
def _take_counts(
    counts: tl.tensor,
    table: tl.tensor,
    record: tl.tensor,
    num_rows: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    groups = tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    found = tl.load(counts + groups, groups < NUM_EXPERTS, 0).to(tl.int64)
    lowest, total = tl.min(found), tl.sum(tl.minimum(found, 2**40))  # So it cannot wrap round.
    if lowest < 0 or total > num_rows:
        report(record, (lowest, total, num_rows))
    else:
        experts = NUM_EXPERTS - 1 - groups if REVERSE else groups
        tl.store(table + 3 + 2 * experts, found.to(tl.int32), groups < NUM_EXPERTS)


@triton.jit(do_not_specialize=["num_routes"])
def _place_sorted(
    table: tl.tensor,
    num_routes: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    REVERSE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program an expert gives its routes their rows, and describes its blocks."""
    route_row, row_route, blocks = sections(table, num_routes, NUM_EXPERTS)
    expert, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(NUM_EXPERTS))
    counts = tl.load(table + 3 + 2 * experts, experts < NUM_EXPERTS, 0)
    first_route = tl.sum(tl.where(experts > expert if REVERSE else experts < expert, counts, 0))
    first_row = tl.sum(tl.where(experts < expert, tl.cdiv(counts, ROWS) * ROWS, 0))
    num_rows = tl.load(table + 3 + 2 * expert)
    for first in range(0, num_rows, _ROWS_AT_ONCE):
        index = first + tl.arange(0, _ROWS_AT_ONCE)
        tl.store(route_row + first_route + index, first_row + index + 1, index < num_rows)
        tl.store(row_route + first_row + index, first_route + index + 1, index < num_rows)
    _describe_blocks(table, blocks, expert, NUM_EXPERTS, ROWS)


@triton.jit
def _describe_blocks(
    table: tl.tensor,
    blocks: tl.tensor,
    expert: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    alone = tl.full((1,), expert, tl.int32)
    first_block = tl.sum(_rows_before(table, alone, NUM_EXPERTS, ROWS)) // ROWS
    first_z_row = tl.sum(_rows_before(table, alone, NUM_EXPERTS, 1))
    num_rows = tl.load(table + 3 + 2 * expert)
    num_blocks = tl.cdiv(num_rows, ROWS)
    tl.store(table + 2 + 2 * expert, first_block)
    if expert == NUM_EXPERTS - 1:
        tl.store(table, first_block + num_blocks)
        tl.store(table + 1, ROWS)
    for first in range(0, num_blocks, _CHUNK):
        index = first + tl.arange(0, _CHUNK)
        entries, used = blocks + 3 * (first_block + index), index < num_blocks
        tl.store(entries, expert, used)
        tl.store(entries + 1, first_z_row + index * ROWS, used)
        tl.store(entries + 2, tl.minimum(num_rows - index * ROWS, ROWS), used)
