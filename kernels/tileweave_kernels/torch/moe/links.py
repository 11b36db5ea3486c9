"""The tasks that move rows between ranks, through shared host memory. A block is an expert."""

from collections.abc import Mapping

from torch import Tensor

from tileweave_kernels.torch.moe import movement
from tileweave_kernels.torch.moe.buffers import MoeBuffers, TaskFunction, gather, part
from tileweave_plan import Op, Tile


def _window(state: MoeBuffers, rank: int) -> Mapping[str, Tensor]:
    assert state.link is not None
    return state.link.windows[rank]


def _segment(state: MoeBuffers, source: int, owner: int, expert: int) -> tuple[slice, slice]:
    """The same rows, as the source and as the owner number them."""
    counts = state.buffers["agreed_counts"]
    first = owner * state.shape.num_experts
    sent = int(counts[source, : first + expert].sum())
    received = int(counts[:, first : first + expert].sum() + counts[:source, first + expert].sum())
    length = int(counts[source, first + expert])
    return slice(sent, sent + length), slice(received, received + length)


def send(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """dispatch and redispatch: gathers a segment's tokens into the owner's rows."""
    rank, pulls = state.plan.rank, state.plan.spec.transport == "pull"
    source, owner = (tile.peer, rank) if pulls else (rank, tile.peer)
    sent, received = _segment(state, source, owner, tile.row)
    tokens = _window(state, source) if pulls else state.buffers
    routes = (tokens["published_routes"] if pulls else state.row_route)[sent]
    for read, written in zip(op.reads, op.writes, strict=True):
        rows = gather(tokens[read], read, routes, state.shape.top_k)
        _window(state, owner)[written][received] = rows


def send_home(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """combine: pushes a segment's results to its source."""
    sent, received = _segment(state, tile.peer, state.plan.rank, tile.row)
    for read, written in zip(op.reads, op.writes, strict=True):
        rows = state.buffers[read][received]
        is_parts = read == "dweight_parts"
        _window(state, tile.peer)[written][sent] = rows.sum(1, keepdim=True) if is_parts else rows


def publish(state: MoeBuffers, op: Op, tile: Tile) -> None:
    """Copies a run of tokens, and as many rows' routes, to where peers can read them."""
    tokens = part(tile.row, state.split.combine)
    for read, written in zip(op.reads, op.writes, strict=True):
        values = state.buffers[read][tokens]
        state.buffers[written][tokens][: len(values)] = values
    rows = part(tile.row, state.split.combine * state.shape.top_k)
    state.buffers["published_routes"][: len(state.row_route)][rows] = state.row_route[rows]


TASKS: dict[str, TaskFunction] = {
    "publish": publish,
    "dispatch": send,
    "redispatch": send,
    "combine": send_home,
    "reduce": movement.combine,
}
