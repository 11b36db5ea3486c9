"""A MoE plan for a runtime that starts whole operators and not tiles."""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import NamedTuple

from tileweave_plan.ascend.moe import AscendMoe
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Op, Plan
from tileweave_plan.order import running_order


class Launch(NamedTuple):
    """All the tasks of one op for some experts."""

    op: Op
    experts: range
    after: tuple[int, ...]
    """The earlier launches, by position, that signal an event which this one waits for."""


@lru_cache(PLANS_KEPT)
def launches_of(plan: Plan[AscendMoe], wave: int) -> tuple[Launch, ...]:
    """Experts go `wave` at a time, and a launch takes the place of its last task."""
    ops, experts = {op.name: op for op in plan.ops}, range(plan.spec.num_local_experts)
    missing = Counter((task.op, task.tile.expert // wave) for task in plan.tasks)
    waits = defaultdict[tuple[str, int], set[int]](set)
    signallers = defaultdict[int, set[tuple[str, int]]](set)
    positions: dict[tuple[str, int], int] = {}
    launches: list[Launch] = []
    for task in running_order(plan):
        key = (task.op, index := task.tile.expert // wave)
        waits[key].update(task.waits)
        for event in task.signals + task.peer_signals:
            signallers[event].add(key)
        missing[key] -= 1
        if not missing[key]:
            after = sorted(
                {positions[other] for event in waits[key] for other in signallers[event]}
            )
            positions[key] = len(launches)
            launches.append(Launch(ops[task.op], experts[index * wave :][:wave], tuple(after)))
    return tuple(launches)
