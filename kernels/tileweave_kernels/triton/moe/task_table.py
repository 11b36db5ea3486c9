"""A plan as the int32 rows that workers read.

    0        op: its position among the kernel's stages
    1        the block that the task works on, or -1
    2, 3, 4  the tile's row, column and expert
    5        the counter to wait on, or 0
    6, 7     its threshold: a constant, plus a multiple of the number of blocks in use
    8, 9     the counters to signal, or 0

Counter 0 hands out tickets, and counter e + 1 is event e. Tasks on blocks that the routing leaves
empty do not run, so an event that all blocks signal has its threshold scaled to those in use.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tileweave_plan import Plan
from tileweave_plan.moe import SplitMoe
from tileweave_plan.moe.graph import ROW_MATMULS, SENDS

TASK_SIZE = 10


class TaskTable(NamedTuple):
    tasks: Tensor
    """In queue order for the megakernel, and op after op for staged launches."""
    by_op: dict[str, Tensor]
    """For staged launches, each op's part of `tasks`."""
    cuts: Tensor
    """With b blocks in use, no task from `cuts[b]` up to `tail` has work, and workers skip them."""
    tail: int
    num_counters: int
    order: np.ndarray
    """The index in the plan of each of `tasks`."""


def build_task_table(
    plan: Plan[SplitMoe], ops: Sequence[str], staged: bool, device: torch.device
) -> TaskTable:
    """Leaves out the tasks of other ops than `ops`. Nothing may wait for those."""
    rows = _encode(plan, ops)
    on_blocks = np.flatnonzero(rows[:, 1] >= 0)
    cuts = np.zeros(plan.spec.num_blocks + 1, np.int32)
    np.maximum.at(cuts, rows[on_blocks, 1] + 1, on_blocks + 1)
    cuts = np.maximum.accumulate(cuts)
    assert cuts[-1] == len(on_blocks), "the tasks on blocks come first"
    order = np.flatnonzero([task.op in ops for task in plan.tasks])
    if staged:
        by_stage = rows[:, 0].argsort(kind="stable")
        rows, order = rows[by_stage], order[by_stage]
    tasks = torch.from_numpy(rows).to(device)
    parts = tasks.split(np.bincount(rows[:, 0]).tolist()) if staged else ()
    by_op = dict(zip(ops, parts, strict=False))
    cut_table = torch.from_numpy(cuts).to(device)
    return TaskTable(tasks, by_op, cut_table, len(on_blocks), len(plan.events) + 1, order)


def _encode(plan: Plan[SplitMoe], ops: Sequence[str]) -> np.ndarray:
    codes = {op: code for code, op in enumerate(ops)}
    rows = []
    for op, tile, waits, signals, _ in plan.tasks:
        if op not in codes:
            continue
        assert len(waits) <= 1
        on_block = op in ROW_MATMULS + SENDS
        awaited = (0, 0, 0)
        if waits:
            threshold = plan.events[waits[0]].threshold
            shares = (threshold, 0) if on_block else (0, threshold // plan.spec.num_blocks)
            awaited = (waits[0] + 1, *shares)
        first, second = (*signals, *(-1,) * (2 - len(signals)))
        block = tile.row if on_block else -1
        rows.append((codes[op], block, *tile[:3], *awaited, first + 1, second + 1))
    return np.array(rows, np.int32)
