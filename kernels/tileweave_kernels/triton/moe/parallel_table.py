"""A push or pull plan as the int32 rows that workers read.

    0           op: its position among the kernel's stages, or -1 for a task that only signals
    1 to 4      the tile's row, column, expert and peer
    5, 6        the counters to signal here, or 0
    7           the counter to signal on the peer, or 0
    8 to 13     for each of two waits: the counter or 0, its threshold, and its label

Counter 0 hands out tickets and notes a failed wait, and counter e + 1 is event e.
"""

from collections.abc import Sequence

import numpy as np

from tileweave_kernels.triton.moe.failures import label
from tileweave_plan import Plan
from tileweave_plan.moe import ParallelMoe

TASK_SIZE = 14


def encode(plan: Plan[ParallelMoe], ops: Sequence[str]) -> np.ndarray:
    """A task of another op than `ops` keeps its waits and signals, and does no work."""
    codes = {op: code for code, op in enumerate(ops)}
    rows = []
    for op, tile, waits, signals, peer_signals in plan.tasks:
        row = [codes.get(op, -1), *tile, *_counters(signals, 2), *_counters(peer_signals, 1)]
        for event in waits:
            name, threshold = plan.events[event]
            row += [event + 1, threshold, label(op, name)]
        rows.append(row + [0] * (TASK_SIZE - len(row)))
    return np.array(rows, np.int32)


def _counters(events: Sequence[int], places: int) -> list[int]:
    assert len(events) <= places
    return [event + 1 for event in events] + [0] * (places - len(events))
