"""One rank's MoE plans for the `sm90` and `cpu` targets.

Rows are a call's routes sorted by expert, and a block is a run of rows of one expert. Routing is
data: it says which expert and rows a block has, and never changes the tasks or their events.

    op                      tile
    dispatch, redispatch    row: a block
    up_proj, act_grad       row: a block; column: a part of I (of both gate and up)
    down_proj, gate_grad    row: a block; column: a part of H
    w1_grad                 expert; row: a part of I, the gate's parts first; column: a part of H
    w2_grad                 expert; row: a part of H; column: a part of I
    combine                 row: a run of tokens
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.model import Direction, Op, Plan, Tile

BLOCK_OPS = frozenset({"dispatch", "redispatch", "up_proj", "down_proj", "act_grad", "gate_grad"})


@dataclass(frozen=True)
class MoeSpec:
    """The shape that a plan serves. `num_tokens` is a bucket, and the experts are one rank's."""

    num_tokens: int
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    dtype: str = "bfloat16"


class Extent(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class MoeSplit:
    """How ops are cut into tasks. A field named after an op is the size of that op's tile."""

    block_rows: int | None
    """The most rows in a block. With None, block b is all the rows of expert b."""
    up_proj: int
    down_proj: int
    act_grad: int
    gate_grad: int
    w1_grad: Extent
    w2_grad: Extent
    combine: int
    lag: int = 0
    """How many blocks an op runs behind its producer, so that it seldom has to wait."""
    copies: frozenset[str] = frozenset()
    """Which of `x_rows`, `dy_rows` and `x_rows_again` are written out by tasks of their own.
    The matmuls gather the others as they read."""
    group: int = 1
    """How many rows of tiles go through the columns together, and so share operands in L2."""


class SplitMoe(NamedTuple):
    """The `spec` of a plan made here."""

    shape: MoeSpec
    split: MoeSplit

    @property
    def num_blocks(self) -> int:
        """The most blocks that any routing fills."""
        shape, block_rows = self.shape, self.split.block_rows
        if block_rows is None:
            return shape.num_experts
        return max_blocks(shape.num_tokens * shape.top_k, shape.num_experts, block_rows)

    def blocks_of(self, group: int) -> range:
        return range(self.num_blocks)[group * self.split.group : (group + 1) * self.split.group]


def max_blocks(num_routes: int, num_experts: int, block_rows: int) -> int:
    """Each expert that has rows ends in at most one block that is not full."""
    return num_routes // block_rows + min(num_experts, num_routes)


def cpu_split(spec: MoeSpec) -> MoeSplit:
    """One task per expert and op: the BLAS library does its own tiling."""
    hidden, width = spec.hidden_size, spec.intermediate_size
    return MoeSplit(
        block_rows=None,
        up_proj=width,
        down_proj=hidden,
        act_grad=width,
        gate_grad=hidden,
        w1_grad=Extent(width, hidden),
        w2_grad=Extent(hidden, width),
        combine=spec.num_tokens,
    )


@lru_cache(maxsize=PLANS_KEPT)
def plan_moe(spec: MoeSpec, split: MoeSplit, direction: Direction) -> Plan[SplitMoe]:
    """The plan of one pass. Its one queue is in topological order, and so is `Plan.ops`."""
    problem = SplitMoe(spec, split)
    builder = PlanBuilder()
    ops = (_add_forward if direction == "forward" else _add_backward)(builder, problem)
    target = "cpu" if split.block_rows is None else "sm90"
    return Plan("moe", direction, target, problem, ops, builder.events(), builder.queues())


def _add_forward(builder: PlanBuilder, problem: SplitMoe) -> tuple[Op, ...]:
    spec, split = problem
    copy_x = "x_rows" in split.copies

    def dispatch(group: int) -> None:
        for block in problem.blocks_of(group):
            builder.add("dispatch", [Tile(block)], signals=[f"x_rows[{block}]"])

    def up_proj(group: int) -> None:
        for tile in group_tiles(problem.blocks_of(group), spec.intermediate_size, split.up_proj):
            builder.add("up_proj", [tile], [f"x_rows[{tile.row}]"] * copy_x, [f"a[{tile.row}]"])

    def down_proj(group: int) -> None:
        for tile in group_tiles(problem.blocks_of(group), spec.hidden_size, split.down_proj):
            builder.add("down_proj", [tile], [f"a[{tile.row}]"], ["y_rows"])

    pipeline([dispatch] * copy_x + [up_proj, down_proj], problem)
    builder.add("combine", token_tiles(problem), waits=["y_rows"])
    return (
        *[Op("dispatch", "vector", ("x",), ("x_rows",))] * copy_x,
        Op("up_proj", "cube", ("x_rows" if copy_x else "x", "w1"), ("z", "a")),
        Op("down_proj", "cube", ("a", "w2"), ("y_rows",)),
        Op("combine", "vector", ("y_rows", "weights"), ("y",)),
    )


def _add_backward(builder: PlanBuilder, problem: SplitMoe) -> tuple[Op, ...]:
    spec, split = problem
    copy_dy, copy_x = "dy_rows" in split.copies, "x_rows_again" in split.copies
    whole_experts = split.block_rows is None
    # Any block may belong to any expert, so a weight gradient waits for all of them. It comes
    # after them in the queue anyway, which makes a counter per expert pointless.
    all_dz = [] if whole_experts else ["dz"]

    def dispatch(group: int) -> None:
        for block in problem.blocks_of(group):
            builder.add("dispatch", [Tile(block)], signals=[f"dy_rows[{block}]"])

    def act_grad(group: int) -> None:
        for tile in group_tiles(problem.blocks_of(group), spec.intermediate_size, split.act_grad):
            waits = [f"dy_rows[{tile.row}]"] * copy_dy
            builder.add("act_grad", [tile], waits, [f"dz[{tile.row}]", *all_dz])
        for block in problem.blocks_of(group) if copy_x else ():
            builder.add("redispatch", [Tile(block)], signals=all_dz or [f"dz[{block}]"])

    def gate_grad(group: int) -> None:
        for tile in group_tiles(problem.blocks_of(group), spec.hidden_size, split.gate_grad):
            builder.add("gate_grad", [tile], [f"dz[{tile.row}]"], ["dx_rows"])

    def weight_grads(expert: int) -> None:
        waits = all_dz or [f"dz[{expert}]"]
        hidden, width, group = spec.hidden_size, spec.intermediate_size, split.group
        builder.add("w2_grad", weight_tiles(expert, 1, hidden, width, split.w2_grad, group), waits)
        builder.add("w1_grad", weight_tiles(expert, 2, width, hidden, split.w1_grad, group), waits)

    steps = [dispatch] * copy_dy + [act_grad, gate_grad]
    combine = token_tiles(problem)
    if whole_experts:
        pipeline([*steps, weight_grads], problem)
        builder.add("combine", combine, waits=["dx_rows"])
    else:
        pipeline(steps, problem)
        # Combine is bound by memory and the weight gradients by arithmetic, so they alternate.
        share = ceil_div(len(combine), spec.num_experts)
        for expert in range(spec.num_experts):
            weight_grads(expert)
            builder.add("combine", combine[expert * share : (expert + 1) * share], ["dx_rows"])

    dy, x = "dy_rows" if copy_dy else "dy", "x_rows_again" if copy_x else "x"
    return (
        *[Op("dispatch", "vector", ("dy",), (dy,))] * copy_dy,
        Op("act_grad", "cube", (dy, "w2", "z", "weights"), ("dz", "weighted_a", "dweight_parts")),
        Op("w2_grad", "cube", (dy, "weighted_a"), ("dw2",)),
        Op("gate_grad", "cube", ("dz", "w1"), ("dx_rows",)),
        Op("combine", "vector", ("dx_rows", "dweight_parts"), ("dx", "dweights")),
        *[Op("redispatch", "vector", ("x",), (x,))] * copy_x,
        Op("w1_grad", "cube", (x, "dz"), ("dw1",)),
    )


def pipeline(steps: Sequence[Callable[[int], None]], problem: SplitMoe) -> None:
    """Adds each step for every group of blocks, each `lag` blocks behind the step before it."""
    size = problem.split.group
    num_groups, lag = ceil_div(problem.num_blocks, size), ceil_div(problem.split.lag, size)
    for front in range(num_groups + lag * (len(steps) - 1)):
        for position, step in enumerate(steps):
            if 0 <= (group := front - position * lag) < num_groups:
                step(group)


def group_tiles(rows: Sequence[int], width: int, columns: int, expert: int = 0) -> list[Tile]:
    return [Tile(row, column, expert) for column in range(ceil_div(width, columns)) for row in rows]


def weight_tiles(
    expert: int, parts: int, height: int, width: int, tile: Extent, group: int = 1
) -> list[Tile]:
    rows = range(parts * ceil_div(height, tile.rows))
    groups = (rows[first : first + group] for first in rows[::group])
    return [each for rows in groups for each in group_tiles(rows, width, tile.columns, expert)]


def token_tiles(problem: SplitMoe) -> list[Tile]:
    return [Tile(row) for row in range(ceil_div(problem.shape.num_tokens, problem.split.combine))]
