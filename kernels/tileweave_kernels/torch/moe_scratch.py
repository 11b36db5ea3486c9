"""Finds the row buffers that a lone worker needs for only one expert at a time.

Those get room for one expert's rows, which then stay in the cache from op to op.
"""

from collections import defaultdict
from functools import lru_cache

from tileweave_plan import Plan, Task
from tileweave_plan.cache import PLANS_KEPT

WEIGHT_OPS = ("w1_grad", "w2_grad")
_TEMPORARY = ("a", "y_rows", "dz", "weighted_a", "dx_rows")


@lru_cache(maxsize=PLANS_KEPT)
def scratch_buffers(plan: Plan) -> frozenset[str]:
    """A buffer qualifies if each task that uses it has one expert, and they come in order."""
    if plan.spec.split.block_rows is not None:
        return frozenset()

    def expert_of(task: Task) -> int:
        if task.op == "combine" and plan.num_ranks == 1:
            return -1
        return task.tile.expert if task.op in WEIGHT_OPS else task.tile.row

    used = {op.name: {*op.reads, *op.writes}.intersection(_TEMPORARY) for op in plan.ops}
    users = defaultdict(list)
    for task in plan.tasks:
        for name in used[task.op]:
            users[name].append(expert_of(task))
    return frozenset(name for name, experts in users.items() if experts == sorted(experts))
