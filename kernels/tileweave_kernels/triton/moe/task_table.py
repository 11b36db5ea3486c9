"""The plan's packed table on the device, and how a kernel reads its records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tileweave_plan import Plan
from tileweave_plan.moe.empty_blocks import skipping_empty_blocks
from tileweave_plan.table import TASK, WAIT, task_table, word_of, words_of


def _words(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(word_of(name)) for name in names.split()]


OP, ROW, COLUMN, EXPERT, PEER, BLOCK = _words("op row column expert peer block")
SIGNALS, PEER_SIGNAL = _words("signals peer_signals")
_COUNTER, _THRESHOLD, _SHARE = _words("counter threshold per_block")
_TASK_WORDS, _WAIT_WORDS = tl.constexpr(TASK.itemsize // 4), tl.constexpr(WAIT.itemsize // 4)


class TaskTable(NamedTuple):
    tasks: Tensor
    """In queue order for the megakernel, and op after op for staged launches."""
    by_op: Sequence[Tensor]
    """For staged launches, each op's part of `tasks`."""
    cuts: Tensor
    """With b blocks in use, no task from `cuts[b]` up to `tail` has work, and workers skip them."""
    tail: int
    order: np.ndarray
    """The index in the plan of each of `tasks`."""


def build_task_table(
    plan: Plan, ops: Sequence[str], staged: bool, device: torch.device
) -> TaskTable:
    """A task's op becomes its position in `ops`. That of any other op only signals, if it does."""
    linked = plan.spec.transport is not None
    table = task_table(plan).copy() if linked else skipping_empty_blocks(plan)
    codes = np.array([ops.index(op.name) if op.name in ops else -1 for op in plan.ops])
    table["op"] = codes[table["op"]]
    order = np.flatnonzero((table["op"] >= 0) | table["signals"].any(1) | linked)
    blocks = table["block"][order]
    on_blocks = np.flatnonzero(blocks >= 0)
    cuts = np.zeros(plan.spec.owner.num_blocks + 1, np.int32)
    np.maximum.at(cuts, blocks[on_blocks] + 1, on_blocks + 1)
    cuts = np.maximum.accumulate(cuts)
    assert cuts[-1] == len(on_blocks), "the tasks on blocks come first"
    if staged:
        order = order[table["op"][order].argsort(kind="stable")]
    tasks = torch.from_numpy(words_of(table)[order]).to(device)
    by_op = tasks.split(np.bincount(table["op"][order]).tolist()) if staged else ()
    return TaskTable(tasks, by_op, torch.from_numpy(cuts).to(device), len(on_blocks), order)


@triton.jit
def task_at(tasks: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tasks + index.to(tl.int64) * _TASK_WORDS


@triton.jit
def read_wait(task: tl.tensor, place: tl.tensor, num_blocks: tl.tensor) -> tuple:
    """The counter, or 0, and the count that ends the wait."""
    wait = task + place * _WAIT_WORDS
    return tl.load(wait + _COUNTER), tl.load(wait + _THRESHOLD) + tl.load(
        wait + _SHARE
    ) * num_blocks
