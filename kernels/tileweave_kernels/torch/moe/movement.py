"""The ops that only move one rank's rows: from tokens to experts, and back."""

from tileweave_kernels.common.routing import sum_routes
from tileweave_kernels.torch.moe.buffers import MoeBuffers, TaskFunction, part
from tileweave_plan import Op, Tile


def dispatch(state: MoeBuffers, op: Op, tile: Tile) -> None:
    _, rows = state.block(tile.row)
    state.buffers[op.writes[0]][rows] = state.read(op.reads[0], rows)


def combine(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """Sums each token's rows: weighted in the forward, plain in the backward."""
    tokens = part(tile.row, state.split.combine)
    route_row, (rows, beside) = state.route_row[tokens], map(state.buffers.__getitem__, op.reads)
    if "y" in op.writes:
        state.buffers["y"][tokens] = sum_routes(rows, route_row, beside[tokens])
    else:
        state.buffers["dx"][tokens] = sum_routes(rows, route_row, None)
        dweights = sum_routes(beside, route_row.reshape(-1, 1), None).sum(1)
        state.buffers["dweights"][tokens] = dweights.view_as(route_row)


TASKS: dict[str, TaskFunction] = {"dispatch": dispatch, "redispatch": dispatch, "combine": combine}
