"""The ops that only move one rank's rows: from tokens to experts, and back."""

import torch
from torch import Tensor

from tileweave_kernels.torch.moe.state import State, TaskFunction, part
from tileweave_plan import Op, Tile


def dispatch(state: State, op: Op, tile: Tile) -> None:
    _, rows = state.block(tile.row)
    state.buffers[op.writes[0]][rows] = state.read(op.reads[0], rows)


def combine(state: State, op: Op, tile: Tile) -> None:
    """Sums each token's rows: weighted in the forward, plain in the backward."""
    tokens = part(tile.row, state.split.combine)
    route_row, (rows, beside) = state.route_row[tokens], map(state.buffers.__getitem__, op.reads)
    if "y" in op.writes:
        state.buffers["y"][tokens] = sum_routes(rows, route_row, beside[tokens])
    else:
        state.buffers["dx"][tokens] = sum_routes(rows, route_row, None)
        dweights = sum_routes(beside, route_row.reshape(-1, 1), None).sum(1)
        state.buffers["dweights"][tokens] = dweights.view_as(route_row)


def sum_routes(rows: Tensor, route_row: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum over its slots of weights[t, k] * rows[route_row[t, k]], in FP32."""
    total = rows.new_zeros((len(route_row), rows.shape[1]), dtype=torch.float32)
    for slot, row in enumerate(route_row.unbind(1) if len(rows) else ()):
        values = rows.index_select(0, row.clamp(min=0)).float()
        if weights is not None:
            values *= weights[:, slot, None]
        total += values.masked_fill_(row[:, None] < 0, 0)
    return total.to(rows.dtype)


TASKS: dict[str, TaskFunction] = {"dispatch": dispatch, "redispatch": dispatch, "combine": combine}
