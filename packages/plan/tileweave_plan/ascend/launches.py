"""A MoE plan for a runtime that starts whole operators and not tiles."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache

from tileweave_plan.ascend.moe import AscendMoe
from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Plan, Tile
from tileweave_plan.order import running_order


@lru_cache(PLANS_KEPT)
def launches_of(plan: Plan[AscendMoe], wave: int) -> Plan[AscendMoe]:
    """The plan in which one task is all of an op's tasks for `wave` experts, from `tile.expert` on.

    It takes the place of the last of them, and waits for the launches that signal their events.
    """
    missing = Counter((task.op, task.tile.expert // wave) for task in plan.tasks)
    waits = defaultdict[str, set[int]](set)
    signallers = defaultdict[int, set[str]](set)
    builder = PlanBuilder()
    for task in running_order(plan):
        key = (task.op, index := task.tile.expert // wave)
        waits[launch := f"{task.op}[{index}]"].update(task.waits)
        for event in task.signals + task.peer_signals:
            signallers[event].add(launch)
        missing[key] -= 1
        if not missing[key]:
            after = sorted({other for event in waits[launch] for other in signallers[event]})
            builder.add(task.op, [Tile(expert=index * wave)], after, [launch])
    return replace(plan, events=builder.events(), queues=builder.queues())
