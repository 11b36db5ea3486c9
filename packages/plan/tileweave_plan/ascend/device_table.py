"""An `ascend910b` plan as a device's workers read it: tasks of one size, and a list of events.

The kernels' `arguments.h` has the same records.
"""

from typing import Any, NamedTuple

import numpy as np

from tileweave_plan.model import Plan, Tile

KINDS = (
    *("dispatch", "up_proj", "swiglu", "down_proj", "w2_grad", "act_grad", "swiglu_grad"),
    *("gate_grad", "combine", "w1_grad", "pack_phi", "post_mix", "projection", "mapping"),
    *("block_input", "prepare", "phi_grad", "previous_grad", "parameter_sum", "terminate"),
)
"""The ops of both blocks, each after those that it waits for."""

_COUNTS = ("first_event", "num_waits", "num_signals", "num_peer_signals", "unused")
TASK = np.dtype([(name, "<i4") for name in ("kind", *Tile._fields, *_COUNTS)])
"""From `first_event` on, the list holds the task's waits, its signals and its peer signals."""
EVENT = np.dtype([("counter", "<i4"), ("threshold", "<i4")])


class DeviceTable(NamedTuple):
    tasks: np.ndarray
    """The cube queue, then the vector queue."""
    events: np.ndarray


def device_table(plan: Plan[Any]) -> DeviceTable:
    if [queue.name for queue in plan.queues] != ["cube", "vector"]:
        raise ValueError(f"a plan for {plan.target!r} has no cube and vector queues")
    if unknown := sorted({op.name for op in plan.ops}.difference(KINDS)):
        raise ValueError(f"the Ascend kernels have no op called {unknown[0]!r}")
    kinds = {name: kind for kind, name in enumerate(KINDS)}
    tasks, counters = [], list[int]()
    starts: dict[tuple[int, ...], int] = {}
    for op, tile, *lists in plan.tasks:
        own = tuple(event for events in lists for event in events)
        if own not in starts:
            starts[own] = len(counters)
            counters += own
        tasks.append((kinds[op], *tile, starts[own], *map(len, lists), 0))
    events = [(counter, plan.events[counter].threshold) for counter in counters]
    return DeviceTable(np.array(tasks, TASK), np.array(events, EVENT))
