"""Opens a push or pull pass: the group's barrier, and the tables that bind the plan to a call."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common.status import RECORD_SIZE
from tileweave_kernels.common.workspace import Shapes
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.launcher import Kernel, Pointer, Size
from tileweave_kernels.triton.moe import barrier, failures, routing, segments
from tileweave_plan import Plan, codec
from tileweave_plan.sizes import ceil_div

_LONGEST_TIMEOUT_MS = 2**31 - 1


@dataclass(frozen=True)
class Group:
    """What the kernels know of the group when they are compiled."""

    num_ranks: int
    num_experts: int
    """On each rank."""
    block_rows: int
    pulls: bool = False
    backward: bool = False


class Peers(NamedTuple):
    """The parts of this rank's window that no `Call` holds, and how to reach the others'."""

    addresses: Any
    arrivals: Any
    counts: Any
    counters: Any
    published_x: Any
    published_dy: Any
    published_weights: Any
    published_routes: Any
    agreed_counts: Any
    segments: Any
    timed_out: Any
    refused: Any
    watchdog: Any


def group_of(plan: Plan) -> Group:
    return Group(plan.num_ranks, plan.spec.shape.num_experts, plan.spec.split.block_rows)


def constants_of(plan: Plan) -> Any:
    """The workers'."""
    pulls, backward = plan.spec.transport == "pull", plan.direction == "backward"
    return as_constants(replace(group_of(plan), pulls=pulls, backward=backward))


def peers_on(device: torch.device) -> Peers:
    records = (failures.TIMED_OUT.record(device), failures.REFUSED.record(device), Size("watchdog"))
    return Peers._make((*map(Pointer, Peers._fields[: -len(records)]), *records))


def milliseconds(seconds: float) -> int:
    return min(max(round(1000 * seconds), 1), _LONGEST_TIMEOUT_MS)


def new_tables(plan: Plan, like: Tensor) -> dict[str, Tensor]:
    """What a forward fills in beside its own routing. "owner" routes the rows received."""
    group, owner, int32 = group_of(plan), plan.spec.owner, torch.int32
    size = routing.routing_size(owner.num_rows, group.num_experts)
    return {
        "owner": like.new_zeros(size, dtype=int32),
        "agreed_counts": like.new_empty(group.num_ranks**2 * group.num_experts + 1, dtype=int32),
        "segments": like.new_empty((owner.num_blocks, group.num_ranks, 2, 4), dtype=int32),
        "bad_id": like.new_zeros(RECORD_SIZE, dtype=torch.int64),
    }


def open_pass(plan: Plan, device: torch.device) -> tuple[list[Kernel], Shapes]:
    """The barrier, and the buffers that it needs. In a forward the kernels exchange the counts,
    even if the hosts have."""
    group, rank, constants = group_of(plan), plan.rank, as_constants(group_of(plan))
    opening = (peers_on(device), rank, len(plan.events) + 1, Size("timeout"))
    if plan.direction == "backward":
        return [Kernel(barrier.open_backward, 1, (*opening, constants))], {}
    agreed, num_rows, num_blocks = (
        Pointer("agreed_counts"),
        plan.spec.num_rows,
        plan.spec.owner.num_blocks,
    )
    checksum = zlib.crc32(repr(codec.encode(plan.spec.split)).encode()) >> 1
    message = (Pointer("routing"), Pointer("bad_id"), num_rows, checksum)
    segment_runs = 2 * group.num_ranks * ceil_div(num_blocks, segments.AT_ONCE.value)
    row_runs = ceil_div(num_rows, segments.ROWS_AT_ONCE.value)
    sizes, record = routing.sort_sizes(num_rows, group.num_experts), routing.BAD_ID.record(device)
    kernels = [
        Kernel(barrier.open_forward, 1, (*opening, *message, agreed, constants)),
        Kernel(
            segments.fill_segments,
            segment_runs,
            (agreed, Pointer("segments"), rank, num_blocks, constants),
        ),
        Kernel(
            segments.fill_row_experts,
            row_runs,
            (agreed, Pointer("row_ids"), rank, num_rows, constants),
        ),
        *routing.sort_kernels(
            ("row_ids", "row_counts", "owner"), record, sizes, group.num_experts, group.block_rows
        ),
    ]
    shapes = {"row_ids": (num_rows,), "row_counts": (group.num_experts, sizes["chunks"])}
    return kernels, {name: (shape, torch.int32) for name, shape in shapes.items()}
