"""Sorts routes by expert. Route t·K + k is slot k of token t.

The table is int32, and the native backend's too:

    row_route  for each row, its route: by expert, then by route, and last those with no expert
    route_row  for each route, its row, or -1
    counts     for each expert, its number of rows
"""

import torch
from torch import Tensor

from tileweave_kernels.common.moe import bad_expert_id
from tileweave_kernels.common.sorted_rows import SortedRows


def routing_size(num_routes: int, num_experts: int) -> int:
    return 2 * num_routes + num_experts


def build_routing(topk_ids: Tensor, num_experts: int) -> Tensor:
    ids = topk_ids.flatten()
    check_ids(ids, num_experts)
    keys = ids.masked_fill(ids < 0, num_experts)
    row_route = keys.argsort(stable=True)
    route_row = row_route.argsort().masked_fill(ids < 0, -1)
    return torch.cat(
        [row_route, route_row, keys.bincount(minlength=num_experts)[:num_experts]]
    ).int()


def routing_of_sorted(rows: SortedRows) -> Tensor:
    counts = rows.host_counts()
    routes, total = torch.arange(rows.num_rows, device="cpu"), int(counts.sum())
    route_row = routes.clone()
    if rows.reverse:  # Each expert's rows then start after those that followed them.
        route_row[:total] += (total + counts - 2 * counts.cumsum(0)).repeat_interleave(counts)
        counts = counts.flip(0)
    row_route = routes.scatter(0, route_row, routes)
    route_row[total:] = -1
    return torch.cat([row_route, route_row, counts]).to(rows.device, torch.int32)


def check_ids(ids: Tensor, num_experts: int) -> None:
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < -1 or highest >= num_experts:
            raise bad_expert_id(lowest if lowest < -1 else highest, num_experts)
