"""Which task happens before which, over the plans of all ranks.

Two things order tasks. A worker finishes a task before it starts its next. An event whose threshold
equals its producers fires after all of them. Workers that draw from one counter may be any number,
so such a queue orders nothing; it cannot deadlock if it finishes with one worker.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.model import Plan, Task


class HappensBefore:
    """Runs the plans with their real workers. A node is a task's index in `tasks`.

    Event e of rank r is counter r·E + e, and sets of counters are the bits of an integer.
    """

    def __init__(self, plans: Sequence[Plan[Any]]) -> None:
        self.plans = plans
        self.tasks: list[Task] = []
        self.ranks: list[int] = []
        self.thresholds = [event.threshold for plan in plans for event in plan.events]
        self.num_events = len(plans[0].events)
        self._queues = [(plan.rank, queue) for plan in plans for queue in plan.queues]
        self._starts = [0, *accumulate(len(queue.tasks) for _, queue in self._queues)]
        for rank, queue in self._queues:
            self.tasks += queue.tasks
            self.ranks += [rank] * len(queue.tasks)
        self.signals = self._counters_signalled()
        self.num_producers = [0] * len(self.thresholds)
        for counters in self.signals:
            for counter in counters:
                self.num_producers[counter] += 1
        self.counts = [0] * len(self.thresholds)
        """Where each counter stood when nothing more could run."""
        self.blocked: dict[int, int] = {}
        """The counter that each worker's task, by node, then still waited for."""
        self.before = [0] * len(self.tasks)
        """The counters that have fired by the time a node starts."""
        self.after = [0] * len(self.tasks)
        """Counters that cannot fire until a node has ended."""
        self._run()
        self._find_after()

    def precedes(self, first: int, second: int) -> bool:
        """Whether `first` has ended before `second` starts, in every possible run."""
        if self.after[first] & self.before[second]:
            return True
        index = bisect_right(self._starts, first) - 1
        stride = self._queues[index][1].num_workers
        in_queue = first < second < self._starts[index + 1]
        return in_queue and stride is not None and (second - first) % stride == 0

    def rest_of_worker(self, node: int) -> range:
        """`node` and the nodes that cannot start while it is blocked."""
        index = bisect_right(self._starts, node) - 1
        return range(node, self._starts[index + 1], self._queues[index][1].num_workers or 1)

    def describe(self, node: int) -> str:
        index = bisect_right(self._starts, node) - 1
        (rank, queue), task = self._queues[index], self.tasks[node]
        tile = ", ".join(f"{axis}={value}" for axis, value in task.tile._asdict().items())
        return f"{task.op}({tile}) at {queue.name}[{node - self._starts[index]}] of rank {rank}"

    def describe_counter(self, counter: int) -> str:
        rank, event = divmod(counter, self.num_events)
        return f"event {self.plans[rank].events[event].name} of rank {rank}"

    def _counters_signalled(self) -> list[tuple[int, ...]]:
        @cache
        def counters(rank: int, events: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(rank * self.num_events + event for event in events)

        return [
            counters(rank, task.signals) + counters(task.tile.peer, task.peer_signals)
            for rank, task in zip(self.ranks, self.tasks, strict=True)
        ]

    def _workers(self) -> Iterator[tuple[range, bool]]:
        """Each worker's nodes, and whether it really runs them one after another."""
        for start, (_, queue) in zip(self._starts, self._queues, strict=False):
            stride, stop = queue.num_workers or 1, start + len(queue.tasks)
            for first in range(start, min(start + stride, stop)):
                yield range(first, stop, stride), queue.num_workers is not None

    def _run(self) -> None:
        counts, thresholds = self.counts, self.thresholds
        gathered = [0] * len(counts)
        waiting = defaultdict[int, list[tuple[range, bool, int]]](list)
        runnable = [(nodes, serial, 0) for nodes, serial in self._workers()]
        while runnable:
            nodes, serial, known = runnable.pop()
            first_counter, satisfied = self.ranks[nodes[0]] * self.num_events, None
            for position, node in enumerate(nodes):
                if (waits := self.tasks[node].waits) != satisfied:
                    counters = [first_counter + event for event in waits]
                    if unfired := [c for c in counters if counts[c] < thresholds[c]]:
                        waiting[unfired[0]].append((nodes[position:], serial, known))
                        break
                    known, satisfied = known if serial else 0, waits
                    for counter in filter(self._is_exact, counters):
                        known |= gathered[counter] | 1 << counter
                self.before[node] = known
                for counter in self.signals[node]:
                    gathered[counter] |= known
                    counts[counter] += 1
                    if counts[counter] == thresholds[counter]:
                        runnable += waiting.pop(counter, ())
        self.blocked = {
            nodes[0]: counter for counter, workers in waiting.items() for nodes, _, _ in workers
        }

    def _find_after(self) -> None:
        """An inexact event is in no `before`, so it does no harm here."""
        bits = cache(lambda counters: sum(1 << counter for counter in set(counters)))
        for nodes, serial in self._workers():
            later = 0
            for node in reversed(nodes):
                own = bits(self.signals[node])
                later = self.after[node] = later | own if serial else own

    def _is_exact(self, counter: int) -> bool:
        return self.thresholds[counter] == self.num_producers[counter]


@lru_cache(PLANS_KEPT)
def running_order(plan: Plan[Any]) -> tuple[Task, ...]:
    """An order in which one thread can run a rank's tasks. Every worker's order is kept.

    Signals to a peer count as if they came back: every rank gives the same ones, so each has
    sent its share of an event before it waits for that event.
    """
    if len(plan.queues) == 1:
        return plan.tasks
    missing = [event.threshold for event in plan.events]
    done = [0] * len(plan.queues)
    order: list[Task] = []
    num_tasks = len(plan.tasks)
    while len(order) < num_tasks:
        reached = len(order)
        for index, queue in enumerate(plan.queues):
            for task in queue.tasks[done[index] :]:
                if any(missing[event] > 0 for event in task.waits):
                    break
                order.append(task)
                done[index] += 1
                for event in task.signals + task.peer_signals:
                    missing[event] -= 1
        if len(order) == reached:
            raise ValueError("the plan's queues cannot be run in order; `verify` names the tasks")
    return tuple(order)
