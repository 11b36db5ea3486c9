"""Hands a plan and its tensors to the C++ workers."""

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tileweave_plan import Plan
from tileweave_plan.table import task_table, words_of

_prepared: WeakKeyDictionary[Plan, tuple[list[str], Tensor]] = WeakKeyDictionary()


def run_plan(
    operator: Callable[..., bool],
    plan: Plan,
    fresh: Mapping[str, Tensor],
    others: Mapping[str, Tensor],
    numbers: Mapping[str, float],
) -> bool:
    """Returns whether every task has run. `fresh` are results and workspaces just allocated."""
    if plan not in _prepared:
        _prepared[plan] = [op.name for op in plan.ops], torch.from_numpy(words_of(task_table(plan)))
    ops, tasks = _prepared[plan]
    tensors = {**fresh, **others, "tasks": tasks}
    sizes = {
        "rank": plan.rank,
        "num_ranks": plan.num_ranks,
        "num_events": len(plan.events),
        "num_threads": torch.get_num_threads(),
        "num_fresh": len(fresh),
    }
    return operator(ops, [*tensors], [*tensors.values()], {**sizes, **numbers})
