"""Runs a plan on the host, as its rank's only worker."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from tileweave_plan import Plan, Task
from tileweave_plan.order import running_order


def run_tasks(
    plan: Plan,
    run: Callable[[Task], object],
    device: torch.device,
    wait: Callable[[Task, int], object] | None = None,
    timed: bool = False,
) -> Tensor | None:
    """A task's producers have started before it. `wait` gets each of its events, for those that
    end later: on a stream, in a library or on another rank.

    If `timed`, returns the `observe.new_times` of the tasks, in the order in which they ran.
    """

    def now() -> int:
        if timed and device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
        return time.time_ns()

    times = []
    # A backward that starts inside an autocast block must keep its forward's dtype.
    with torch.autocast(device.type, enabled=False):
        for task in running_order(plan):
            drawn = now()
            if wait:
                for event in task.waits:
                    wait(task, event)
            started = now()
            run(task)
            times.append((0, drawn, started, now()))
    return torch.tensor(times, dtype=torch.int64, device="cpu") if timed else None
