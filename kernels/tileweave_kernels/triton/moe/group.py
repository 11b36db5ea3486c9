"""Opens a push or pull pass: the group's barrier, and the tables that bind the plan to a call."""

import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common.link import Link
from tileweave_kernels.common.status import RECORD_SIZE
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import barrier, failures, segments
from tileweave_kernels.triton.moe.routing import build_routing, new_table
from tileweave_kernels.triton.relaunch import launch, signature
from tileweave_plan import Plan, codec
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe import MoeSplit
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

    addresses: Tensor
    arrivals: Tensor
    counts: Tensor
    counters: Tensor
    published_x: Tensor
    published_dy: Tensor
    published_weights: Tensor
    published_routes: Tensor
    agreed_counts: Tensor
    segments: Tensor
    timed_out: Tensor
    refused: Tensor
    watchdog: Tensor


class Tables(NamedTuple):
    """A link's."""

    owner: Tensor
    """The routing of the rows received."""
    agreed_counts: Tensor
    segments: Tensor
    bad_id: Tensor
    """A record in which the source's routing has reported one."""


def group_of(plan: Plan) -> Group:
    return Group(plan.num_ranks, plan.spec.shape.num_experts, plan.spec.split.block_rows)


def constants_of(plan: Plan) -> Any:
    """The workers'."""
    pulls, backward = plan.spec.transport == "pull", plan.direction == "backward"
    return as_constants(replace(group_of(plan), pulls=pulls, backward=backward))


def peers_of(link: Link, rank: int, tables: Tables) -> Peers:
    home, device = link.windows[rank], link.addresses.device
    return Peers(
        addresses=link.addresses,
        watchdog=link.watchdog,
        agreed_counts=tables.agreed_counts,
        segments=tables.segments,
        timed_out=failures.TIMED_OUT.record(device),
        refused=failures.REFUSED.record(device),
        **{name: home[name] for name in Peers._fields if name in home},
    )


def milliseconds(seconds: float) -> int:
    return min(max(round(1000 * seconds), 1), _LONGEST_TIMEOUT_MS)


def connect(plan: Plan, topk_ids: Tensor) -> tuple[Tensor, ...]:
    """The source's routing, then `Tables` for the forward's `open_pass` to fill."""
    group, owner = group_of(plan), plan.spec.owner
    num_experts = group.num_ranks * group.num_experts
    bad_id = topk_ids.new_zeros(RECORD_SIZE, dtype=torch.int64)
    source = build_routing(topk_ids, num_experts, segments.SOURCE_ROWS.value, bad_id)
    return source, *Tables(
        owner=new_table(source, owner.num_rows, group.num_experts),
        agreed_counts=source.new_empty(group.num_ranks * num_experts + 1),
        segments=source.new_empty((owner.num_blocks, group.num_ranks, 2, 4)),
        bad_id=bad_id,
    )


def open_pass(plan: Plan, link: Link, peers: Peers, source: Tensor) -> None:
    """The barrier. In a forward the kernels exchange the counts, even if the hosts have."""
    group, rank, tables = group_of(plan), plan.rank, Tables(*link.tables)
    constants = as_constants(group)
    key = (source.device, constants, signature(peers.published_x, *tables))
    opening = (peers, rank, len(plan.events) + 1, milliseconds(link.timeout))
    if plan.direction == "backward":
        launch(barrier.open_backward, 1, key, *opening, constants)
        return
    agreed, num_rows, num_blocks = tables.agreed_counts, plan.spec.num_rows, len(tables.segments)
    message = (source, tables.bad_id, num_rows, _checksum(plan.spec.split))
    launch(barrier.open_forward, 1, key, *opening, *message, agreed, constants)
    runs = 2 * group.num_ranks * ceil_div(num_blocks, segments.AT_ONCE.value)
    launch(segments.fill_segments, runs, key, agreed, tables.segments, rank, num_blocks, constants)
    ids, runs = source.new_empty((num_rows, 1)), ceil_div(num_rows, segments.ROWS_AT_ONCE.value)
    launch(segments.fill_row_experts, runs, key, agreed, ids, rank, num_rows, constants)
    build_routing(ids, group.num_experts, group.block_rows, table=tables.owner)


@lru_cache(maxsize=PLANS_KEPT)
def _checksum(split: MoeSplit) -> int:
    return zlib.crc32(repr(codec.encode(split)).encode()) >> 1
