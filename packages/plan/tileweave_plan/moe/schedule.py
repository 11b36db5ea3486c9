"""The `sm90` and `cpu` plans of one rank, alone or in a group that pushes or pulls.

A source's routes go in order of global expert, then of route. An owner's rows go in order of local
expert, source rank and route. A segment is the part of an owner's block that one source supplies.

    op                      tile
    publish                 row: a run of tokens, copied to where peers can read them (pull)
    announce, release       peer: who is told that the tokens are there, or no longer needed (pull)
    dispatch, redispatch    row: a block; peer: its owner (push) or the source (pull). One segment.
    cast_x, cast_dy         row: a block; column: a part of H
    up_proj, act_grad       row: a block; column: a part of I (of both gate and up)
    down_proj, gate_grad    row: a block; column: a part of H
    w1_grad                 expert; row: a part of I, the gate's parts first; column: a part of H
    w2_grad                 expert; row: a part of H; column: a part of I
    up_low, down_low        row: a block; column: a part of the rank. So are their gradients.
    bias and lora grads     expert; row and column: as the gradient of their matrix, or of the rank
    combine                 row: one of this rank's blocks; peer: the source. One segment, pushed.
    reduce                  row: a run of tokens. One rank does it in combine, which has this tile.
    finish                  ends the pass once no peer reads this rank's memory (pull)

The backward sends x again, so that nothing it needs lives in buffers that layers share. A pass
starts after a barrier, with every counter at zero. All ranks put their tasks in the same order,
apart from the peer, and a task comes after its producers on every rank. So the earliest unfinished
task in the group can always run, however few workers each rank has.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Direction, Op, Plan
from tileweave_plan.moe.graph import ON_EXPERTS, SENDS, fuse, layouts_of, width_of
from tileweave_plan.moe.spec import MoeSpec, MoeSplit, ParallelMoe, Problem, SplitMoe
from tileweave_plan.sizes import ceil_div
from tileweave_plan.table import Run, TableBuilder

_FUSED: dict[str, tuple[str, ...]] = {
    "up_proj": ("up_proj", "swiglu", "cast_a"),
    "act_grad": ("act_grad", "swiglu_grad", "cast_dz"),
}
_BEFORE = {
    "up_proj": ("up_low", "cast_x"),
    "down_proj": ("down_low",),
    "act_grad": ("down_low_grad", "cast_dy"),
    "gate_grad": ("up_low_grad",),
}
"""A plan has one of each at most, since FP8 does not go with LoRA."""
_ON_X = " ".join(_BEFORE["up_proj"])
_FORWARD = f"dispatch {_ON_X} up_proj down_low down_proj combine"
_W2_GRADS, _W1_GRADS = " ".join(ON_EXPERTS[:4]), " ".join(ON_EXPERTS[4:])
_ACT_GRAD, _GATE_GRAD = "cast_dy down_low_grad act_grad down_low", "up_low_grad gate_grad combine"
_OP_ORDER = {
    ("forward", False): _FORWARD,
    ("forward", True): f"{_FORWARD} reduce",
    ("backward", False): (
        f"dispatch {_ACT_GRAD} {_W2_GRADS} {_GATE_GRAD} redispatch {_ON_X} {_W1_GRADS}"
    ),
    ("backward", True): (
        f"dispatch redispatch {_ACT_GRAD} {_GATE_GRAD} {_ON_X} {_W2_GRADS} {_W1_GRADS} reduce"
    ),
}
"""By direction, and whether there are peers."""


def plan_moe(spec: MoeSpec, split: MoeSplit, direction: Direction) -> Plan[SplitMoe]:
    """The cached plan of one pass. Its one queue is in topological order, and so is `Plan.ops`."""
    return plan_parallel_moe(SplitMoe(spec, split), direction, 0)


@lru_cache(maxsize=PLANS_KEPT)
def plan_parallel_moe[P: (SplitMoe, ParallelMoe)](
    spec: P, direction: Direction, rank: int
) -> Plan[P]:
    ops = _ops(spec, direction)
    schedule = _Schedule(spec, ops, rank)
    schedule.forward() if direction == "forward" else schedule.backward()
    target = "cpu" if spec.split.block_rows is None else "sm90"
    return schedule.builder.plan("moe", direction, target, spec, rank, spec.num_ranks)


def _ops(problem: Problem, direction: Direction) -> tuple[Op, ...]:
    names = _OP_ORDER[direction, problem.transport is not None].split()
    groups = {name: _FUSED.get(name, (name,)) for name in names}
    if problem.transport is None:
        x_rows = "x_rows" if direction == "forward" else "x_rows_again"
        copies = problem.split.copies
        found = {"row_weights": "weights"}
        found |= {} if x_rows in copies else {"x_rows": "x"}
        found |= {} if "dy_rows" in copies else {"dy_rows": "dy"}
        groups["combine"] = ("combine", "reduce")
        ops = fuse(direction, groups, found, {"x_rows": x_rows}, problem.shape)
        return tuple(replace(op, unit="vector") if op.unit == "link" else op for op in ops)
    ops = fuse(direction, groups, {}, {}, problem.shape)
    if problem.transport == "push":
        return ops
    sent = tuple(buffer for op in ops if op.name in SENDS for buffer in op.reads)
    return (
        Op("publish", "vector", sent, _published(sent)),
        *(Op(name, "link", (), ()) for name in ("announce", "release", "finish")),
        *(replace(op, reads=_published(op.reads)) if op.name in SENDS else op for op in ops),
    )


def _published(buffers: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"published_{name}" for name in buffers)


class _Schedule:
    """In an event's name, {} stands for the task's block, or for a weight gradient's expert."""

    def __init__(self, problem: Problem, ops: tuple[Op, ...], rank: int) -> None:
        self.builder, self.ops = TableBuilder(ops), {op.name: op for op in ops}
        self.shape, self.split, self.layouts = problem.shape, problem.split, layouts_of(problem)
        self.linked, self.pulls = problem.transport is not None, problem.transport == "pull"
        self.whole_experts = self.split.block_rows is None
        self.num_blocks = problem.owner.num_blocks
        self.rotation = (rank + np.arange(problem.num_ranks)) % problem.num_ranks
        lag = ceil_div(self.split.lag, self.split.group)
        self.pipeline = partial(self.builder.interleave, lag=lag)

    def forward(self) -> None:
        dispatch = self.send("dispatch", "x_rows[{}]")
        experts = [
            *self.project("up_proj", ["x_rows[{}]"] * len(dispatch), ["a[{}]"]),
            *self.finish_rows("down_proj", "a[{}]", "y_rows"),
        ]
        self.publish()
        self.overlap([dispatch], experts)
        self.builder.interleave([[self.reduce("y_rows")]])
        self.release()

    def backward(self) -> None:
        # Where any block may belong to any expert, a weight gradient waits for all of them. It
        # comes after them in the queue anyway, which makes a counter per expert pointless.
        first, second = self.before("up_proj"), "down_low" in self.ops
        ready = (
            "operands" if self.linked or first or second else "dz"
        ) + "[{}]" * self.whole_experts
        x_ready = f"x_{ready}" if self.linked else ready
        dispatch, redispatch = (
            self.send("dispatch", "dy_rows[{}]"),
            self.send("redispatch", "x_rows[{}]" if first else x_ready),
        )
        *early, act_grad = self.project(
            "act_grad", ["dy_rows[{}]"] * len(dispatch), ["dz[{}]", ready]
        )
        gate_grad, *late = self.finish_rows("gate_grad", "dz[{}]", "dx_rows", ready)
        if first:
            gate_grad.append(self.multiply(first, ["x_rows[{}]"] * len(redispatch), [x_ready]))
        if second:
            gate_grad.append(self.multiply("down_low", ["dz[{}]"], [ready]))
        weight_grads = [
            self.weight_grad(op, [ready, x_ready] if "1" in op else [ready])
            for op in ON_EXPERTS
            if op in self.ops
        ]
        # Between ranks x travels first, since the weight gradients follow the last block at once.
        sends = [dispatch, redispatch] if self.linked else [dispatch]
        experts = [*early, act_grad if self.linked else act_grad + redispatch, gate_grad, *late]
        reduce = self.reduce("dx_rows")
        self.publish()
        self.overlap(sends, [*experts, weight_grads] if self.whole_experts else experts)
        if self.whole_experts:
            weight_grads = []
        elif not self.linked:
            # Combine is bound by memory and the weight gradients by arithmetic, so they alternate.
            runs = np.arange(len(reduce.turns))
            reduce = reduce._replace(turns=runs // ceil_div(len(runs), self.shape.num_experts))
        self.builder.interleave([weight_grads, [reduce]])
        self.release()

    def overlap(self, sends: list[list[Run]], experts: list[list[Run]]) -> None:
        if self.linked and self.whole_experts:
            # A lone worker sends everything first, so that no peer waits for it to compute.
            self.pipeline(sends)
            self.pipeline(experts)
        else:
            self.pipeline([*filter(None, sends), *experts])

    def send(self, op: str, arrived: str) -> list[Run]:
        if op not in self.ops:
            return []
        if self.pulls:
            return [self.segments(op, ["published"], [arrived, "pulled"])]
        return [self.segments(op, **{"peer_signals" if self.linked else "signals": [arrived]})]

    def segments(self, op: str, *events: list[str], **named: list[str]) -> Run:
        block, step = np.indices((self.num_blocks, len(self.rotation))).reshape(2, -1)
        tile = {"row": block, "peer": self.rotation[step]}
        return Run(op, block // self.split.group, tile, block, *events, **named)

    def multiply(self, op: str, waits: list[str], signals: list[str]) -> Run:
        num_columns = ceil_div(width_of(self.ops[op], self.shape), self.split.columns(op))
        block, column = self.grid(self.num_blocks, num_columns * self.split.num_slices)
        tile = {"row": block, "column": column}
        return Run(op, block // self.split.group, tile, block, waits, signals)

    def before(self, op: str) -> str | None:
        present = [name for name in _BEFORE[op] if name in self.ops]
        assert len(present) <= 1
        return present[0] if present else None

    def project(self, op: str, waits: list[str], signals: list[str], *low: str) -> list[list[Run]]:
        """A matmul by weights, after a cast or LoRA's other factor, which also signals `low`."""
        if (before := self.before(op)) is None:
            return [[self.multiply(op, waits, signals)]]
        event = self.ops[before].writes[0] + "[{}]"
        return [
            [self.multiply(before, waits, [event, *low])],
            [self.multiply(op, [event], signals)],
        ]

    def finish_rows(self, op: str, operand: str, result: str, *low: str) -> list[list[Run]]:
        """A pass's last matmul by weights, and between ranks its results' way home."""
        if not self.linked:
            return self.project(op, [operand], [result], *low)
        combine = self.segments("combine", ["results[{}]"], peer_signals=["returned"])
        return [*self.project(op, [operand], ["results[{}]"], *low), [combine]]

    def weight_grad(self, op: str, waits: list[str]) -> Run:
        layout, extent = self.layouts[self.ops[op].writes[0]], self.split.extent(op)
        num_rows = layout.halves * ceil_div(layout.height, extent.rows)
        row, column = self.grid(num_rows, ceil_div(layout.width, extent.columns))
        expert, index = np.indices((self.shape.num_experts, len(row))).reshape(2, -1)
        tile = {"row": row[index], "column": column[index], "expert": expert}
        return Run(op, expert, tile, expert, waits)

    def reduce(self, rows: str) -> Run:
        if self.linked:
            return self.by_tokens("reduce", ["returned"])
        return self.by_tokens("combine", [rows])

    def by_tokens(self, op: str, *events: list[str]) -> Run:
        """They take the turn after every expert's."""
        row = np.arange(ceil_div(self.shape.num_tokens, self.split.combine))
        return Run(op, np.full_like(row, self.shape.num_experts), {"row": row}, row, *events)

    def grid(self, num_rows: int, num_columns: int) -> tuple[np.ndarray, np.ndarray]:
        """The tiles' rows and columns: a group of rows goes through the columns together."""
        size = self.split.group
        group, column, line = np.indices((ceil_div(num_rows, size), num_columns, size))
        row = group * size + line
        return row[row < num_rows], column[row < num_rows]

    def publish(self) -> None:
        if self.pulls:
            self.builder.interleave([[self.by_tokens("publish", [], ["copied"])]])
            self.tell_peers("announce", "copied", "published")

    def release(self) -> None:
        if self.pulls:
            self.tell_peers("release", "pulled", "released")
            self.builder.interleave([[Run("finish", np.zeros(1, int), {}, 0, ["released"])]])

    def tell_peers(self, op: str, after: str, news: str) -> None:
        run = Run(op, 0 * self.rotation, {"peer": self.rotation}, 0, [after], [], [news])
        self.builder.interleave([[run]])
