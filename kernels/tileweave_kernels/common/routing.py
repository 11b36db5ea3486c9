"""Sorts routes by expert with PyTorch's operators. Route t·K + k is slot k of token t.

The table is int32:

    row_route  for each row, its route: by expert, then by route, and last those with no expert
    route_row  for each route, its row, or -1
    counts     for each expert, its number of rows

Rows that come sorted are tokens with one route, which their counts imply. Those past the counts'
sum have none.
"""

import torch
from torch import Tensor


def build_routing(topk_ids: Tensor, num_experts: int) -> Tensor:
    ids = topk_ids.flatten()
    check_ids(ids, num_experts)
    keys = ids.masked_fill(ids < 0, num_experts)
    row_route = keys.argsort(stable=True)
    route_row = row_route.argsort().masked_fill(ids < 0, -1)
    counts = keys.bincount(minlength=num_experts)[:num_experts]
    return torch.cat([row_route, route_row, counts]).int()


def routing_of_sorted(counts: Tensor, num_rows: int, reverse: bool) -> Tensor:
    """On the host. With `reverse`, the first count is the last expert's."""
    counts = host_counts(counts, num_rows)
    routes, total = torch.arange(num_rows, device="cpu"), int(counts.sum())
    route_row = routes.clone()
    if reverse:  # Each expert's rows then start after those that followed them.
        route_row[:total] += (total + counts - 2 * counts.cumsum(0)).repeat_interleave(counts)
        counts = counts.flip(0)
    row_route = routes.scatter(0, route_row, routes)
    route_row[total:] = -1
    return torch.cat([row_route, route_row, counts]).int()


def ids_of_sorted(counts: Tensor, rows: Tensor, reverse: bool) -> Tensor:
    """The [rows, 1] `topk_ids` that say the same as `counts`."""
    ends = host_counts(counts, len(rows)).cumsum(0).to(rows.device)
    groups = torch.searchsorted(ends, torch.arange(len(rows), device=rows.device), right=True)
    ids = len(ends) - 1 - groups if reverse else groups
    return ids.masked_fill(groups == len(ends), -1)[:, None]


def sum_routes(rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum over its slots of weights[t, k] * rows[route_row[t, k]], in FP32."""
    total = rows.new_zeros((len(route_row), rows.shape[1]), dtype=torch.float32)
    for slot, row in enumerate(route_row.unbind(1) if len(rows) else ()):
        values = rows.index_select(0, row.clamp(min=0)).float()
        if weights is not None:
            values *= weights[:, slot, None]
        total += values.masked_fill_(row[:, None] < 0, 0)
    return total


def check_ids(ids: Tensor, num_experts: int) -> None:
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < -1 or highest >= num_experts:
            raise bad_expert_id(lowest if lowest < -1 else highest, num_experts)


def host_counts(counts: Tensor, num_rows: int) -> Tensor:
    """The counts, checked, as int64."""
    values = counts.tolist()
    if min(values) < 0 or sum(values) > num_rows:
        raise bad_counts(min(values), sum(values), num_rows)
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def bad_expert_id(expert_id: int, num_experts: int) -> ValueError:
    return ValueError(
        f"topk_ids holds the expert id {expert_id}, outside [0, {num_experts}); "
        "use -1 for a slot with no route"
    )


def bad_counts(lowest: int, total: int, num_rows: int) -> ValueError:
    found = f"holds the count {lowest}" if lowest < 0 else f"sums to {total}"
    return ValueError(
        f"tokens_per_expert {found}, and there are {num_rows} rows; pass each expert's own number "
        "of rows, not a running total"
    )
