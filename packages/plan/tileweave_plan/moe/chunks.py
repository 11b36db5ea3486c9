"""One rank's MoE plans for the collective transport, which moves a chunk of tokens at a time.

A row is a token on a rank that holds one or more of its experts.

    op          tile
    dispatch    row: a chunk. Its all-to-alls; it signals when this rank's rows have arrived.
    experts     row: a chunk. The one-rank plan on the routes received, and each row's sum.
    combine     row: a chunk. The all-to-alls that take the sums home.
    reduce      the sum over each token's ranks

A link task only starts its transfer, so a chunk travels while the chunk before it computes.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.footprints import Buffer, Geometry, Region, Work
from tileweave_plan.model import Direction, Op, Plan, Task, Tile, check_direction
from tileweave_plan.moe.graph import PARAMETERS, STEPS, fuse, layouts
from tileweave_plan.moe.spec import MoeSpec
from tileweave_plan.sizes import ceil_div

_MOST_CHUNKS = 4
_RENAMED = {"dweight_parts": "dweight_rows"}


@dataclass(frozen=True)
class CollectiveMoe:
    """The `spec` of a plan made here."""

    shape: MoeSpec
    """The bucket of the group's largest token count, and one rank's experts."""
    num_ranks: int
    num_chunks: int

    @classmethod
    def of(cls, shape: MoeSpec, num_ranks: int) -> "CollectiveMoe":
        """With the chunks that `mega_moe` uses. C of them hide all but 1/C of the transfers, and
        go through the weights C times, so the best C grows as the root of rows over weights."""
        rows = shape.num_tokens * min(shape.top_k, num_ranks)
        best = math.isqrt(4 * rows // (shape.num_experts * shape.intermediate_size))
        return cls(shape, num_ranks, min(max(best, 1), _MOST_CHUNKS))


class ChunkedMoe(NamedTuple):
    """The `spec` of a collective plan in a version 1 file. Its chunks are of experts."""

    num_local_experts: int
    num_ranks: int

    @property
    def num_chunks(self) -> int:
        return ceil_div(self.num_local_experts, ceil_div(self.num_local_experts, _MOST_CHUNKS))


def _ops(direction: Direction, shape: MoeSpec) -> tuple[Op, ...]:
    """Routing weights travel with x and are applied by the owner, which keeps both."""
    moves = ("dispatch", "redispatch", "combine", "reduce")
    inner = tuple(step.name for step in STEPS[direction] if step.name not in moves)
    groups: dict[str, tuple[str, ...]]
    groups = {name: (name,) for name in ("dispatch", "experts", "combine", "reduce")}
    found = {"weights": None, "row_weights": "row_weights"}
    groups["experts"] = inner
    dispatch, experts, *rest = fuse(direction, groups, found, _RENAMED, shape)
    if direction == "forward":
        dispatch = replace(dispatch, reads=("x", "weights"), writes=("x_rows", "row_weights"))
        experts = replace(experts, reads=(*experts.reads, "row_weights"))
    return dispatch, experts, *rest


@lru_cache(maxsize=PLANS_KEPT)
def plan_collective_moe(
    spec: CollectiveMoe, direction: Direction, rank: int = 0, target: str = "cpu"
) -> Plan[CollectiveMoe]:
    """All ranks and targets have the same tasks. Chunks add to the weight gradients in order."""
    check_direction(direction)
    builder = PlanBuilder()
    for ahead in range(spec.num_chunks + 1):
        if ahead < spec.num_chunks:
            builder.add("dispatch", [Tile(ahead)], signals=[f"arrived[{ahead}]"])
        if (chunk := ahead - 1) >= 0:
            ready = [f"arrived[{chunk}]"] + [f"computed[{chunk - 1}]"] * (chunk > 0)
            builder.add("experts", [Tile(chunk)], ready, [f"computed[{chunk}]"])
            builder.add("combine", [Tile(chunk)], [f"computed[{chunk}]"], ["returned"])
    builder.add("reduce", [Tile()], ["returned"])
    graph = (_ops(direction, spec.shape), builder.events(), builder.queues())
    return Plan("moe", direction, target, spec, *graph, rank, spec.num_ranks)


class ChunkedGeometry(Geometry):
    """A row of a buffer is a chunk's share of it, and the library orders what crosses ranks."""

    def __init__(self, plan: Plan[Any]) -> None:
        super().__init__(plan)
        self.buffers = {
            name: Buffer(name, 1 if op.name == "reduce" else plan.spec.num_chunks, 1, size)
            for op in plan.ops
            for name, size in zip(op.writes, map(self.bytes_of, op.writes), strict=True)
        }

    def bytes_of(self, buffer: str) -> int:
        return 0

    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        rank, rows, columns = self.whole(buffer)
        if task.op in ("dispatch", "experts", "combine"):
            rows = (task.tile.row, task.tile.row + 1)
        return rank, rows, columns

    def work(self, task: Task) -> Work:
        raise ValueError(
            "a collective plan of format version 1 has no shape, so it has no cost to simulate; "
            "make a new one with `tileweave plan --transport collective`"
        )


class CollectiveGeometry(ChunkedGeometry):
    whole_device = True

    def __init__(self, plan: Plan[CollectiveMoe]) -> None:
        self.spec, self.shape = spec, shape = plan.spec, plan.spec.shape
        self.layouts = layouts(shape)
        self.value_bytes = 4 if shape.dtype == "float32" else 2
        self.pair_rows = shape.num_tokens * _chance_of_visit(shape, spec.num_ranks)
        """Those that one rank sends to another in a pass."""
        super().__init__(plan)

    def bytes_of(self, buffer: str) -> int:
        shape = self.shape
        # A row has a routing weight, and its gradient, for each slot of its token.
        layout = self.layouts["weights" if "weight" in buffer else buffer]
        entries = {"y": shape.num_tokens, "z": shape.num_tokens * shape.top_k}
        entries |= dict.fromkeys(("dx", "dweights"), shape.num_tokens)
        entries |= {f"d{name}": shape.num_experts for name in PARAMETERS}
        rows = shape.num_tokens * min(shape.top_k, self.spec.num_ranks)
        return entries.get(buffer, rows) * layout.entry_bytes

    def work(self, task: Task) -> Work:
        shape, (num_ranks, num_chunks) = self.shape, (self.spec.num_ranks, self.spec.num_chunks)
        token, backward = shape.hidden_size * self.value_bytes, self.plan.direction == "backward"
        rows = self.pair_rows * num_ranks / num_chunks
        if task.op == "reduce":
            return Work(0, ((task, rows * num_chunks * token),), shape.num_tokens * token)
        if task.op != "experts":
            # Ids and routing weights go out with x, and their gradients come home with dx.
            words = {("dispatch", False): 2, ("combine", True): 1}.get((task.op, backward), 0)
            gathered = rows * token * (task.op == "dispatch")
            sent = rows / num_ranks * (token + 4 * words * shape.top_k)
            return Work(0, ((task, gathered),), gathered, sent)
        routes = shape.num_tokens * shape.top_k / num_chunks
        matrix = shape.hidden_size * shape.intermediate_size
        # A route's rows pass through memory for its gathers, matmuls and sums.
        wide, narrow = (12, 11) if backward else (7, 4)
        moved = routes * (wide * token + narrow * shape.intermediate_size * self.value_bytes)
        # Several chunks add their weight gradients in FP32.
        gradients = backward * (8 if num_chunks > 1 else self.value_bytes)
        moved += 3 * shape.num_experts * matrix * (self.value_bytes + gradients)
        return Work((12 if backward else 6) * routes * matrix, ((task, moved),), rows * token)


def _chance_of_visit(shape: MoeSpec, num_ranks: int) -> float:
    """That one or more of a token's K different experts are on a given rank."""
    total, others = shape.num_experts * num_ranks, shape.num_experts * (num_ranks - 1)
    if shape.top_k > others:
        return 1
    ways = [math.lgamma(n + 1) - math.lgamma(n + 1 - shape.top_k) for n in (others, total)]
    return 1 - math.exp(ways[0] - ways[1])
