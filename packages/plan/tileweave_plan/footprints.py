"""What the verifier, storage reuse and the simulator need to know about a kind of plan."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tileweave_plan.model import Plan, Task

type Interval = tuple[int, int]
type Region = tuple[int, Interval, Interval]
"""The rank that holds a buffer, and rows and columns of it."""

SWIGLU_OPERATIONS = 8
"""Vector operations for one activation value, or for each of its two gradients."""


class Buffer(NamedTuple):
    """A matrix. Equal buffers lay out their tiles alike, so one can lie over the other."""

    axis: str
    """What its rows are."""
    num_rows: int
    num_columns: int
    num_bytes: int


class Work(NamedTuple):
    """What a task costs under its geometry's routing, which is even unless `route` changes it."""

    operations: float = 0
    reads: tuple[tuple[Hashable, float], ...] = ()
    """Each operand's bytes, under a key that tasks reading the same values share."""
    written_bytes: float = 0
    sent_bytes: float = 0
    """To rank `tile.peer`, or from it if negative. Free if that is the task's own rank. A task
    of the whole device sends as much to every rank."""
    is_spare: bool = False
    """Whether the routing leaves it nothing to do, so that it signals before the pass starts."""


class Geometry(ABC):
    """Says which part of which buffer each task of a plan touches, and what that costs."""

    buffers: Mapping[str, Buffer]
    """At least those that the plan writes, at the largest size that routing can give them."""

    value_bytes: int = 2
    """Of an activation."""

    whole_device: bool = False
    """Whether each task is launches that fill the device, and not one worker's tile."""

    transient: frozenset[str] = frozenset()
    """The buffers that nothing reads once the pass has ended."""

    def __init__(self, plan: Plan[Any]) -> None:
        self.plan = plan
        self.ops = {op.name: op for op in plan.ops}

    @abstractmethod
    def region(self, task: Task, buffer: str, writing: bool) -> Region:
        """All that `task` may touch of `buffer`, whatever the routing."""

    @abstractmethod
    def work(self, task: Task) -> Work: ...

    def route(self, shares: Sequence[float]) -> None:
        """Gives each of a rank's experts that share of its rows."""
        raise ValueError(f"shares are not modelled for {self.plan.target} {self.plan.block} plans")

    def plan_of(self, rank: int) -> Plan[Any]:
        """Another rank's part in the same pass, built without the planner's cache: a large group
        would push out the plans that this rank runs."""
        return replace(self.plan, rank=rank)

    def group(self) -> list[Plan[Any]]:
        """The plan and those of the other ranks."""
        plan = self.plan
        return [plan if r == plan.rank else self.plan_of(r) for r in range(plan.num_ranks)]

    def whole(self, buffer: str) -> Region:
        """Also the answer for an op that this geometry does not know."""
        _, num_rows, num_columns, _ = self.buffers[buffer]
        return self.plan.rank, (0, num_rows), (0, num_columns)


def part(index: int, size: int, total: int, offset: int = 0) -> Interval:
    """Run number `index` of `size` out of `total`, moved by `offset`. The last may be short."""
    start = index * size
    return offset + start, offset + max(start, min(start + size, total))


def length(interval: Interval) -> int:
    return interval[1] - interval[0]
