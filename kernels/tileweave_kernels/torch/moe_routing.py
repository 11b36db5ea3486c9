"""Sorts routes by expert and reads the counts back, which gives each block its rows."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.moe_interface import bad_expert_id


class Block(NamedTuple):
    expert: int
    rows: slice


class Routing(NamedTuple):
    """A route is token·K + slot. Rows are the routes in order of expert, then of route."""

    row_route: Tensor
    """[rows]"""
    row_token: Tensor
    """[rows]"""
    route_row: Tensor
    """[T, K]. A slot with no route points at row `num_rows`, one past the last."""
    expert_rows: list[slice]
    blocks: list[Block]

    @property
    def num_rows(self) -> int:
        return self.expert_rows[-1].stop


def routing_size(num_routes: int, num_experts: int) -> int:
    return 2 * num_routes + num_experts


def build_routing(topk_ids: Tensor, num_experts: int) -> Tensor:
    """Packs `row_route`, `route_row` and the rows per expert into one table."""
    ids = topk_ids.flatten()
    if ids.numel():
        lowest, highest = map(int, ids.aminmax())
        if lowest < -1 or highest >= num_experts:
            raise bad_expert_id(lowest if lowest < -1 else highest, num_experts)
    keys = ids.masked_fill(ids < 0, num_experts)
    row_route = keys.argsort(stable=True)
    counts = keys.bincount(minlength=num_experts)[:num_experts]
    route_row = torch.empty_like(row_route)
    route_row[row_route] = torch.arange(len(ids), device=ids.device).minimum(counts.sum())
    return torch.cat([row_route, route_row, counts]).int()


def read_routing(table: Tensor, num_tokens: int, top_k: int, block_rows: int | None) -> Routing:
    num_routes = num_tokens * top_k
    bounds = [0, *accumulate(table[2 * num_routes :].tolist())]
    expert_rows = list(map(slice, bounds, bounds[1:]))
    if block_rows is None:
        blocks = [Block(expert, rows) for expert, rows in enumerate(expert_rows)]
    else:
        blocks = [
            Block(expert, slice(start, min(start + block_rows, rows.stop)))
            for expert, rows in enumerate(expert_rows)
            for start in range(rows.start, rows.stop, block_rows)
        ]
    row_route = table[: bounds[-1]]
    route_row = table[num_routes : 2 * num_routes].view(num_tokens, top_k)
    return Routing(row_route, row_route // top_k, route_row, expert_rows, blocks)
