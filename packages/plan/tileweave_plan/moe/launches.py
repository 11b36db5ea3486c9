"""A push or pull plan as launches that follow each other on one stream.

Each matmul is a launch of its own, which neither waits nor signals. Workers run the other tasks,
between them. The order of the launches stands in for the events that a matmul signals, and gates
for those that peers signal to a matmul: a gate is a task that only waits. An FP8 cast counts as one
more matmul.
"""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from tileweave_plan.model import Plan
from tileweave_plan.moe.graph import CASTS, ON_BLOCKS
from tileweave_plan.moe.spec import ParallelMoe
from tileweave_plan.table import task_table

GATE = -1
"""Its op in a table."""

_SENDING = ("publish", "announce", "dispatch", "redispatch", "release")


class Launch(NamedTuple):
    op: str | None
    """That of a launch with one program for each task, or None for the workers."""
    table: np.ndarray
    order: np.ndarray
    """The index in the plan of each record's task. For a gate, of a task whose wait it makes."""


def staged_launches(plan: Plan[ParallelMoe]) -> list[Launch]:
    table = task_table(plan)
    names = np.array([op.name for op in plan.ops])[table["op"]]
    counters = table["waits"]["counter"]
    matmuls = [op.name for op in plan.ops if op.unit == "cube" or op.name in CASTS]
    middle = [op.name for op in plan.ops if op.name not in (*_SENDING, "finish")]
    by_matmuls = np.isin(counters, table["signals"][np.isin(names, matmuls)])
    by_peers = np.isin(counters, table["peer_signals"]) & (counters > 0)
    launches: list[Launch] = []
    for are_matmuls, group in groupby([*_SENDING, *middle, "finish"], matmuls.__contains__):
        ops = list(group)
        order = np.flatnonzero(np.isin(names, ops))
        if not are_matmuls:
            launches.append(Launch(None, _keeping(table, order, ~by_matmuls), order))
            continue
        _, first = np.unique((counters * by_peers)[order], axis=0, return_index=True)
        waiters = np.sort(order[first][by_peers[order[first]].any(1)])
        gates, before = _keeping(table, waiters, by_peers), launches.pop()
        gates["op"], gates["signals"] = GATE, 0
        launches.append(
            Launch(None, np.append(before.table, gates), np.append(before.order, waiters))
        )
        for op in ops:
            own = table[order := np.flatnonzero(names == op)]
            own["block"] = own["row"] if op in ON_BLOCKS else -1
            launches.append(Launch(op, own, order))
    return launches


def _keeping(table: np.ndarray, order: np.ndarray, waits: np.ndarray) -> np.ndarray:
    records = table[order]
    records["waits"]["counter"] *= waits[order]
    return records
