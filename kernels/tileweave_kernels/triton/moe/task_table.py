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
from tileweave_plan.moe.launches import GATE, Launch, staged_launches
from tileweave_plan.table import TASK, WAIT, launch_order, task_table, word_of, words_of


def _words(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(word_of(name)) for name in names.split()]


OP, ROW, COLUMN, EXPERT, PEER, BLOCK = _words("op row column expert peer block")
SIGNALS, PEER_SIGNAL = _words("signals peer_signals")
_COUNTER, _THRESHOLD, _SHARE = _words("counter threshold per_block")
_TASK_WORDS, _WAIT_WORDS = tl.constexpr(TASK.itemsize // 4), tl.constexpr(WAIT.itemsize // 4)


class Part(NamedTuple):
    """The tasks of one launch."""

    op: str | None
    """That of a stage kernel, or None for the megakernel."""
    tasks: Tensor
    order: np.ndarray
    """The index in the plan of each of `tasks`."""


class TaskTable(NamedTuple):
    parts: list[Part]
    cuts: Tensor
    """With b blocks in use, no task from `cuts[b]` up to `tail` has work, and workers skip them."""
    tail: int
    timed: np.ndarray
    """The parts' `order`s in one, but for a gate the index after the plan's last task."""
    storages: list[Tensor]


def build_task_table(
    plan: Plan, ops: Sequence[str], workers_ops: Sequence[str], device: torch.device
) -> TaskTable:
    """Of `ops`, which have work, the megakernel runs `workers_ops` and stage kernels the rest.

    A task's op becomes its position in `workers_ops`. That of any other only signals, if it does.
    """
    launches = _launches(plan, ops, len(workers_ops) < len(ops))
    table = np.concatenate([launch.table for launch in launches])
    order = np.concatenate([launch.order for launch in launches])
    timed = np.where(table["op"] == GATE, len(task_table(plan)), order)
    codes = [workers_ops.index(op.name) if op.name in workers_ops else -1 for op in plan.ops]
    table["op"] = np.array([*codes, -1])[table["op"]]
    cuts = np.zeros(plan.spec.owner.num_blocks + 1, np.int32)
    on_blocks = np.flatnonzero((table["block"] >= 0) & (len(workers_ops) == len(ops)))
    np.maximum.at(cuts, table["block"][on_blocks] + 1, on_blocks + 1)
    cuts = np.maximum.accumulate(cuts)
    assert cuts[-1] == len(on_blocks), "the tasks on blocks come first"
    storages = [torch.from_numpy(array).to(device) for array in (words_of(table), cuts)]
    parts: list[Part] = []
    for launch, tasks in zip(
        launches, storages[0].split([len(launch.order) for launch in launches]), strict=True
    ):
        if launch.op is None and parts:  # The megakernel is compiled for an aligned table.
            storages.append(tasks := tasks.clone())
        parts.append(Part(launch.op, tasks, launch.order))
    return TaskTable(parts, storages[1], len(on_blocks), timed, storages)


def _launches(plan: Plan, ops: Sequence[str], staged: bool) -> list[Launch]:
    if plan.spec.transport is not None:
        whole = Launch(None, task_table(plan), np.arange(len(task_table(plan))))
        return (
            [one for one in staged_launches(plan) if one.op in (None, *ops)] if staged else [whole]
        )
    table = skipping_empty_blocks(plan)
    names = np.array([op.name for op in plan.ops])[table["op"]]
    chosen: dict[str | None, np.ndarray]
    if staged:
        chosen = {op: names == op for op in launch_order(plan) if op in ops}
    else:
        chosen = {None: np.isin(names, ops) | table["signals"].any(1)}
    return [Launch(op, table[rows], np.flatnonzero(rows)) for op, rows in chosen.items()]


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
