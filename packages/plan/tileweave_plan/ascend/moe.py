"""The expert FFN on Ascend, from dispatch to combine.

P ranks hold L experts and S tokens each. A source has room for S rows for every expert, so a
token's repeated routes are merged first. Routing weights are applied outside the plan.

    op                      tile
    dispatch, combine       expert: local to its owner; peer: the other end; row: a run of S rows
    swiglu, swiglu_grad     expert; row: a run of the expert's P·S rows
    each matmul             expert; column: one cube core's share of the output's columns
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from itertools import chain

from tileweave_plan.ascend.cores import DEFAULT_CUBE_CORES, DEFAULT_SPLIT, TARGET, core_queues
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Direction, Event, Op, Plan, Task, Tile, check_direction
from tileweave_plan.moe.activation import Activation
from tileweave_plan.moe.graph import AXES, Layout, fuse, layouts
from tileweave_plan.moe.spec import MoeSpec
from tileweave_plan.sizes import ceil_div

MOST_TASKS = 2**22
"""In one plan, and in all the plans that `plan_ascend_group` builds."""

_FRACTAL = 16
"""A cube works on this many columns at a time."""

# The tiling records hold 2I in 32 bits, and stand once for each core.
_LARGEST = {"hidden_size": 2**31 - 1, "intermediate_size": 2**31 - 1, "num_cube_cores": 2**10}


def _ops(direction: Direction, steps: str, result: str) -> tuple[Op, ...]:
    """No step is fused. The forward keeps received x and a, and routing weights stay outside."""
    outside = dict.fromkeys(("row_weights", "dweight_parts", "returned_dweights"))
    groups = {step: (step,) for step in steps.split()}
    ops = fuse(direction, groups, outside | {"weighted_a": "a"}, {"returned": result})
    # Both weight gradients name the matmul's input first.
    ops = tuple(replace(op, reads=op.reads[::-1]) if op.name == "w2_grad" else op for op in ops)
    weight_grads = sorted(b for op in ops for b in op.writes if AXES[b] == "experts")
    return (*ops, Op("terminate", "vector", (result, *weight_grads), ()))


OPS: dict[Direction, tuple[Op, ...]] = {
    "forward": _ops("forward", "dispatch up_proj swiglu down_proj combine", "y"),
    "backward": _ops(
        "backward", "dispatch act_grad w2_grad swiglu_grad gate_grad combine w1_grad", "dx"
    ),
}


@dataclass(frozen=True)
class AscendMoe:
    """What shapes a plan. `num_tokens` is S, and `num_experts` counts those of all ranks."""

    num_tokens: int = 2048
    hidden_size: int = 7168
    intermediate_size: int = 2048
    num_experts: int = 32
    top_k: int = 8
    ep: int = 4
    dtype_size: int = 2
    num_cube_cores: int = DEFAULT_CUBE_CORES
    split: int = DEFAULT_SPLIT
    """Rows in a vector core's tile."""
    layout: str = "EIO"
    peer_rotation: bool = True
    backward_interleave: bool = True
    gated: bool = True

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type in (int, bool) and type(value) is not each.type:
                wanted = "an integer" if each.type is int else "True or False"
                raise TypeError(f"{each.name}={value!r} must be {wanted}")
            if each.type is int and value < 1:
                raise ValueError(f"{each.name}={value} must be at least 1")
            if each.name in _LARGEST and value > _LARGEST[each.name]:
                raise ValueError(f"{each.name}={value} must be at most {_LARGEST[each.name]}")
        if self.dtype_size not in (2, 4):
            raise ValueError(f"dtype_size={self.dtype_size} is unknown; use 2 or 4 bytes")
        if self.num_experts % self.ep:
            raise ValueError(
                f"{self.num_experts} experts cannot be shared evenly by ep={self.ep} ranks; "
                "choose an ep that divides the number of experts"
            )
        if self.layout not in ("EIO", "EOI"):
            raise ValueError(f"layout={self.layout!r} is unknown; use 'EIO' or 'EOI'")

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.ep

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        sizes = (self.hidden_size, self.intermediate_size, self.num_local_experts, self.top_k)
        activation = Activation("swiglu" if self.gated else "silu")
        return layouts(MoeSpec(self.num_tokens, *sizes, activation=activation))

    def width(self, buffer: str) -> int:
        """Values in a row of `buffer`. A weight's rows are its inputs."""
        layout = self.layouts[buffer]
        return layout.halves * (layout.height if layout.axis == "experts" else layout.width)

    def core_columns(self, buffer: str, core: int) -> tuple[int, int]:
        """The columns of `buffer` that one cube core writes. Narrow buffers leave some idle."""
        width = self.width(buffer)
        fractals, cores = ceil_div(width, _FRACTAL), self.num_cube_cores
        first, last = core * fractals // cores, (core + 1) * fractals // cores
        return first * _FRACTAL, min(last * _FRACTAL, width)

    def tasks_per_expert(self, op: Op) -> int:
        """Dispatch cuts rows into runs of `split`, and whatever reads rows keeps that cut, but
        for a matmul: it needs all of an expert's rows, so the cores share its columns."""
        if op.unit == "cube":
            return self.num_cube_cores
        if op.unit == "link":
            return self.ep * ceil_div(self.num_tokens, self.split)
        return ceil_div(self.ep * self.num_tokens, self.split)

    def num_tasks(self, direction: Direction) -> int:
        """On one rank, `terminate` included."""
        return self.num_local_experts * sum(map(self.tasks_per_expert, OPS[direction][:-1])) + 1


type _Tasks = dict[str, list[list[Task]]]


@lru_cache(maxsize=4)
def _wire(spec: AscendMoe, direction: Direction) -> tuple[tuple[Event, ...], _Tasks]:
    """The events, and each op's tasks by expert. Ranks differ only in order, so they share these.

    An op signals an event for each expert, or "done" if only `terminate` reads what it writes.
    """
    *ops, terminate = OPS[direction]
    experts = range(spec.num_local_experts)

    def event(op: Op, expert: int) -> str:
        return "done" if op.writes[0] in terminate.reads else f"{op.name}[{expert}]"

    thresholds = Counter[str]()
    for op in ops:
        for expert in experts:
            thresholds[event(op, expert)] += spec.tasks_per_expert(op)
    index = {name: position for position, name in enumerate(thresholds)}

    def tasks(op: Op, expert: int) -> list[Task]:
        waits = tuple(index[event(maker, expert)] for maker in ops if maker.writes[0] in op.reads)
        signals, parts = (index[event(op, expert)],), range(spec.tasks_per_expert(op))
        if op.unit == "link":
            tiles = (Tile(part // spec.ep, 0, expert, part % spec.ep) for part in parts)
            return [Task(op.name, tile, waits, peer_signals=signals) for tile in tiles]
        if op.unit == "cube":
            return [Task(op.name, Tile(0, part, expert), waits, signals) for part in parts]
        return [Task(op.name, Tile(part, 0, expert), waits, signals) for part in parts]

    by_op = {op.name: [tasks(op, expert) for expert in experts] for op in ops}
    by_op[terminate.name] = [[Task(terminate.name, Tile(), (index["done"],))]]
    return tuple(map(Event, thresholds, thresholds.values())), by_op


def _link_order(spec: AscendMoe, by_expert: list[list[Task]], rank: int) -> Iterator[list[Task]]:
    """With rotation: expert, tile, then the peers from this rank on. Without: by global expert."""
    if not spec.peer_rotation:
        yield from (tasks[peer :: spec.ep] for peer in range(spec.ep) for tasks in by_expert)
        return
    for tasks in by_expert:
        for first in range(0, len(tasks), spec.ep):
            yield tasks[first + rank : first + spec.ep] + tasks[first : first + rank]


def _order(spec: AscendMoe, direction: Direction, by_op: _Tasks, rank: int) -> Iterator[list[Task]]:
    interleave = direction == "backward" and spec.backward_interleave
    for op in OPS[direction]:
        if op.unit == "link":
            yield from _link_order(spec, by_op[op.name], rank)
        elif interleave and op.name == "act_grad":
            yield from chain.from_iterable(zip(by_op["w2_grad"], by_op["act_grad"], strict=True))
        elif not (interleave and op.name == "w2_grad"):
            yield from by_op[op.name]


@lru_cache(PLANS_KEPT)
def plan_ascend_moe(spec: AscendMoe, direction: Direction, rank: int = 0) -> Plan[AscendMoe]:
    """The cached plan of one pass on one rank."""
    _check_size(spec, direction, 1)
    if not 0 <= rank < spec.ep:
        raise ValueError(f"rank={rank} is outside [0, {spec.ep}), the ranks of ep={spec.ep}")
    events, by_op = _wire(spec, direction)
    tasks = chain.from_iterable(_order(spec, direction, by_op, rank))
    queues = core_queues(OPS[direction], tasks, spec.num_cube_cores)
    return Plan("moe", direction, TARGET, spec, OPS[direction], events, queues, rank, spec.ep)


def plan_ascend_group(spec: AscendMoe, direction: Direction) -> list[Plan[AscendMoe]]:
    """The plans of all ranks."""
    _check_size(spec, direction, spec.ep)
    return [plan_ascend_moe(spec, direction, rank) for rank in range(spec.ep)]


def _check_size(spec: AscendMoe, direction: Direction, num_ranks: int) -> None:
    check_direction(direction)
    if (num_tasks := num_ranks * spec.num_tasks(direction)) > MOST_TASKS:
        raise ValueError(
            f"{num_tasks:,} tasks on {num_ranks} rank(s) are past the limit of {MOST_TASKS:,}; "
            "lower num_tokens or num_experts, or raise split"
        )
