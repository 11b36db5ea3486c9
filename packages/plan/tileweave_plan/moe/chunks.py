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
from tileweave_plan.footprints import Buffer, Geometry, Region, Work
from tileweave_plan.model import Direction, Op, Plan, Task, Tile
from tileweave_plan.moe.graph import STEPS, fuse

_MOST_CHUNKS = 4
_RENAMED = {"dweight_parts": "dweight_rows"}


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


def _ops(direction: Direction) -> tuple[Op, ...]:
    """The backward finds the rows of x that the forward received."""
    moves = ("dispatch", "redispatch", "combine", "reduce")
    experts = tuple(step.name for step in STEPS[direction] if step.name not in moves)
    groups = {"dispatch": ("dispatch",), "experts": experts}
    return fuse(direction, groups | {"combine": ("combine",), "reduce": ("reduce",)}, {}, _RENAMED)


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
        "moe", direction, "cpu", spec, _ops(direction), events, queues, rank, spec.num_ranks
    )


class ChunkedGeometry(Geometry):
    """A row is a chunk, and the library orders what crosses ranks."""

    def __init__(self, plan: Plan[ChunkedMoe]) -> None:
        super().__init__(plan)
        self.buffers = {
            name: Buffer(name, 1 if op.name == "reduce" else len(plan.spec.chunks), 1, 0)
            for op in plan.ops
            for name in op.writes
        }

    def plan_of(self, rank: int) -> Plan[ChunkedMoe]:
        return plan_chunked_moe.__wrapped__(self.plan.spec, self.plan.direction, rank)

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        if task.op in ("dispatch", "experts", "combine"):
            rows = (task.tile.row, task.tile.row + 1)
        return rank, rows, columns

    def work(self, task: Task) -> Work:
        raise ValueError("a collective plan serves any shape, so it has no cost to simulate")
