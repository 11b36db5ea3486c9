"""A push or pull plan's events between ranks, as a host thread gives them and waits for them."""

from functools import lru_cache

from tileweave_kernels.common.fence import fence
from tileweave_kernels.common.link import Link
from tileweave_kernels.common.peer_error import Wait, name_experts
from tileweave_plan import Plan, Task
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.moe.graph import ON_BLOCKS, ON_EXPERTS
from tileweave_plan.table import task_table


class HostSignals:
    """For plans whose blocks are whole experts. Counter e + 1 is event e."""

    def __init__(self, plan: Plan, link: Link) -> None:
        self._plan, self._link = plan, link
        self._counters = [window["counters"].numpy() for window in link.windows]

    def give(self, task: Task) -> None:
        for event in task.peer_signals:
            fence()
            self._counters[task.tile.peer][event + 1, self._plan.rank] += 1

    def wait(self, task: Task, event: int) -> None:
        """Returns at once unless ranks signal the event. Each, this one too, owes a share."""
        plan = self._plan
        if event + 1 not in _remote_counters(plan):
            return
        name, threshold = plan.events[event]
        shares = self._counters[plan.rank][event + 1, : plan.num_ranks]

        def poll() -> tuple[int, list[int]]:
            counts = shares.tolist()
            late = [rank for rank, count in enumerate(counts) if count * len(counts) < threshold]
            return sum(counts), late

        count = plan.spec.shape.num_experts
        first = plan.rank * count
        if task.op in ON_BLOCKS + ON_EXPERTS:
            first, count = (
                first + (task.tile.row if task.op in ON_BLOCKS else task.tile.expert),
                1,
            )
        wait = Wait(plan.rank, task.op, name, threshold, name_experts(first, count))
        assert self._link.wait is not None
        self._link.wait(poll, wait, self._link.timeout)

    def reset(self) -> None:
        """Every signal of a pass has been awaited by its end, and the next opens with a barrier."""
        self._counters[self._plan.rank][: len(self._plan.events) + 1] = 0


@lru_cache(maxsize=PLANS_KEPT)
def _remote_counters(plan: Plan) -> frozenset[int]:
    return frozenset(task_table(plan)["peer_signals"].ravel().tolist())
