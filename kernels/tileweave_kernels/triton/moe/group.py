"""Opens a push or pull pass: the group's barrier, and the tables that bind the plan to a call."""

import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from tileweave_kernels.ep_interface import Link
from tileweave_kernels.triton.constants import as_constants
from tileweave_kernels.triton.moe import barrier, failures, segments
from tileweave_kernels.triton.moe.routing import build_routing
from tileweave_kernels.triton.relaunch import through_triton
from tileweave_plan import Plan, codec
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.moe import MoeSplit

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


class Tables(NamedTuple):
    """A link's."""

    owner: Tensor
    """The routing of the rows received."""
    agreed_counts: Tensor
    segments: Tensor


def group_of(plan: Plan) -> Group:
    return Group(plan.num_ranks, plan.spec.shape.num_experts, plan.spec.split.block_rows)


def constants_of(plan: Plan) -> Any:
    """The megakernel's."""
    pulls, backward = plan.spec.transport == "pull", plan.direction == "backward"
    return as_constants(replace(group_of(plan), pulls=pulls, backward=backward))


def peers_of(link: Link, rank: int, tables: Tables) -> Peers:
    home, device = link.windows[rank], link.addresses.device
    return Peers(
        addresses=link.addresses,
        agreed_counts=tables.agreed_counts,
        segments=tables.segments,
        timed_out=failures.TIMED_OUT.record(device),
        refused=failures.REFUSED.record(device),
        **{name: home[name] for name in Peers._fields if name in home},
    )


def milliseconds(seconds: float) -> int:
    return min(max(round(1000 * seconds), 1), _LONGEST_TIMEOUT_MS)


def open_forward(plan: Plan, link: Link, topk_ids: Tensor, checks_ids: bool) -> tuple[Tensor, ...]:
    """The source's routing, then the `Tables`. The kernels exchange the counts in any case."""
    group, num_rows, num_blocks = group_of(plan), plan.spec.num_rows, plan.spec.owner.num_blocks
    constants, num_experts = as_constants(group), group.num_ranks * group.num_experts
    source = build_routing(topk_ids, num_experts, segments.SOURCE_ROWS.value, checked=False)
    agreed = source.new_empty(group.num_ranks * num_experts + 1)
    table = source.new_empty((num_blocks, group.num_ranks, 2, 4))
    opening = _opening(plan, link, Tables(source, agreed, table))
    message = (
        source,
        topk_ids,
        topk_ids.numel() * checks_ids,
        num_rows,
        _checksum(plan.spec.split),
    )
    through_triton(barrier.open_forward, (1,), *opening, *message, agreed, constants)

    grid = (ceil_div(num_blocks, segments.AT_ONCE.value), group.num_ranks, 2)
    through_triton(segments.fill_segments, grid, agreed, table, plan.rank, num_blocks, constants)
    ids, runs = source.new_empty((num_rows, 1)), ceil_div(num_rows, segments.ROWS_AT_ONCE.value)
    through_triton(segments.fill_row_experts, (runs,), agreed, ids, plan.rank, num_rows, constants)
    return source, *Tables(build_routing(ids, group.num_experts, group.block_rows), agreed, table)


def open_backward(plan: Plan, link: Link) -> None:
    opening = _opening(plan, link, Tables(*link.tables))
    through_triton(barrier.open_backward, (1,), *opening, as_constants(group_of(plan)))


def _opening(plan: Plan, link: Link, tables: Tables) -> tuple[Peers, int, int, int]:
    peers, num_counters = peers_of(link, plan.rank, tables), len(plan.events) + 1
    return peers, plan.rank, num_counters, milliseconds(link.timeout)


@lru_cache(maxsize=PLANS_KEPT)
def _checksum(split: MoeSplit) -> int:
    return zlib.crc32(repr(codec.encode(split)).encode()) >> 1
