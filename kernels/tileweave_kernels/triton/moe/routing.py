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

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweave_kernels.common.moe import PassSignature
from tileweave_kernels.common.routing import bad_counts, bad_expert_id, host_counts
from tileweave_kernels.common.status import DeferredError
from tileweave_kernels.triton.device import report
from tileweave_kernels.triton.launcher import Kernel, Pointer, Size
from tileweave_kernels.triton.tile_table import BLOCK_ROWS

SOURCE_ROWS = tl.constexpr(16)
"""In a group, the block that a source pads each expert's routes to."""
_MOST_ROWS = tl.constexpr(max(BLOCK_ROWS))
ROUTES_A_CHUNK = 128
_CHUNK = tl.constexpr(ROUTES_A_CHUNK)
_EXPERTS_AT_ONCE = tl.constexpr(32)
_CHUNKS_AT_ONCE = tl.constexpr(1024)
_ROWS_AT_ONCE = tl.constexpr(1024)
BAD_ID = DeferredError(lambda details: bad_expert_id(*details[:2]))
_BAD_COUNTS = DeferredError(lambda details: bad_counts(*details[:3]))


def routing_size(num_routes: int, num_experts: int) -> int:
    """Enough for any block size, so that it follows from the shapes alone."""
    num_rows = num_routes + (num_experts + 1) * max(BLOCK_ROWS)
    num_blocks = num_routes // min(BLOCK_ROWS) + num_experts
    return 2 + 2 * num_experts + num_routes + num_rows + 3 * num_blocks


def sort_sizes(num_routes: int, num_experts: int) -> dict[str, int]:
    """For `sort_kernels`, which have nothing to do without routes."""
    num_chunks, num_scans = -(-num_routes // ROUTES_A_CHUNK), num_experts * (num_routes > 0)
    return {
        "routes": num_routes,
        "chunks": num_chunks,
        "scans": num_scans,
        "places": num_chunks + num_scans,
    }


def sort_kernels(
    names: tuple[str, str, str],
    record: Any,
    sizes: Mapping[str, Any],
    num_experts: int,
    block_rows: int,
) -> list[Kernel]:
    """`names` are those of the ids, of room for int32 [experts, chunks], and of the zeroed table.
    A bad id gets no row, and is reported."""
    (ids, counts, table), num_routes = map(Pointer, names), sizes["routes"]
    placing = (ids, counts, table, num_routes, num_experts, block_rows)
    return [
        Kernel(_count, sizes["chunks"], (ids, counts, record, num_routes, num_experts)),
        Kernel(_scan, sizes["scans"], (counts, table, sizes["chunks"])),
        Kernel(_place, sizes["places"], placing, {"num_warps": 8}),
    ]


def routing_kernels(signature: PassSignature, num_experts: int, block_rows: int) -> list[Kernel]:
    """They fill a forward's "routing". In a group, a bad id goes to slot 1 of "bad_id"."""
    sizes = {name: Size(name) for name in sort_sizes(0, 0)}
    if signature.rows == "routed":
        record = Pointer("bad_id") if signature.place else BAD_ID.record(signature.device)
        block_rows = SOURCE_ROWS.value if signature.place else block_rows
        return sort_kernels(
            ("ids", "chunk_counts", "routing"), record, sizes, num_experts, block_rows
        )
    # Bad counts on the device give no expert a row, and are reported.
    table, record = Pointer("routing"), _BAD_COUNTS.record(signature.device)
    shape = (sizes["routes"], num_experts, signature.rows == "reversed")
    return [
        Kernel(_take_counts, 1, (Pointer("ids"), table, record, *shape)),
        Kernel(_place_sorted, num_experts, (table, *shape, block_rows)),
    ]


def uploaded(counts: Tensor, rows: Tensor) -> Tensor:
    """Counts from the host, checked, on the device of `rows`."""
    checked = host_counts(counts, len(rows))
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        # A captured copy would read the host's memory again in each replay.
        checked = torch.stack([rows.new_full((), n, dtype=counts.dtype) for n in checked.tolist()])
    return checked.to(rows.device, counts.dtype, non_blocking=True)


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
