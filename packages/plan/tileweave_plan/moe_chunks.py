"""One rank's MoE plans for the collective transport, which moves a chunk of experts at a time.

    op          tile
    dispatch    row: a chunk. One all-to-all; it signals when this rank's rows have arrived.
    experts     row: a chunk. The one-rank plan of the chunk's experts, on the rows received.
    combine     row: a chunk. The all-to-all that takes the results home.
    reduce      the sum over each token's routes

A link task only starts its transfer, so a chunk travels while the chunk before it computes.
"""

from functools import lru_cache
from typing import NamedTuple

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.model import Direction, Op, Plan, Tile

_MOST_CHUNKS = 4


class ChunkedMoe(NamedTuple):
    """The `spec` of a plan made here. It serves any token count."""

    num_local_experts: int
    num_ranks: int

    @property
    def chunks(self) -> list[range]:
        """The local experts of each chunk."""
        experts = range(self.num_local_experts)
        size = ceil_div(len(experts), _MOST_CHUNKS)
        return [experts[first : first + size] for first in experts[::size]]


_OPS = {
    "forward": (
        Op("dispatch", "link", ("x",), ("x_rows",)),
        Op("experts", "cube", ("x_rows", "w1", "w2"), ("z", "y_rows")),
        Op("combine", "link", ("y_rows",), ("returned",)),
        Op("reduce", "vector", ("returned", "weights"), ("y",)),
    ),
    "backward": (
        Op("dispatch", "link", ("dy", "weights"), ("dy_rows", "row_weights")),
        Op(
            "experts",
            "cube",
            ("dy_rows", "row_weights", "x_rows", "z", "w1", "w2"),
            ("dx_rows", "dweight_rows", "dw1", "dw2"),
        ),
        Op("combine", "link", ("dx_rows", "dweight_rows"), ("returned", "returned_dweights")),
        Op("reduce", "vector", ("returned", "returned_dweights"), ("dx", "dweights")),
    ),
}


@lru_cache(maxsize=PLANS_KEPT)
def plan_chunked_moe(spec: ChunkedMoe, direction: Direction, rank: int) -> Plan[ChunkedMoe]:
    builder = PlanBuilder()
    num_chunks = len(spec.chunks)
    for ahead in range(num_chunks + 1):
        if ahead < num_chunks:
            builder.add("dispatch", [Tile(ahead)], signals=[f"arrived[{ahead}]"])
        if (chunk := ahead - 1) >= 0:
            builder.add("experts", [Tile(chunk)], [f"arrived[{chunk}]"], [f"computed[{chunk}]"])
            builder.add("combine", [Tile(chunk)], [f"computed[{chunk}]"], ["returned"])
    builder.add("reduce", [Tile()], ["returned"])
    events, queues = builder.events(), builder.queues()
    return Plan(
        "moe", direction, "cpu", spec, _OPS[direction], events, queues, rank, spec.num_ranks
    )
