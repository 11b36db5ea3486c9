"""What a plan is made of. Every block and target shares these types."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

Direction = Literal["forward", "backward"]


@dataclass(frozen=True)
class Op:
    """A node of a block's graph: the kind of core it needs and the buffers it touches."""

    name: str
    unit: Literal["cube", "vector", "link"]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class Tile(NamedTuple):
    """The part of an op that one task computes, in tile indices. Unused axes stay at zero."""

    row: int = 0
    column: int = 0
    expert: int = 0
    peer: int = 0


class Event(NamedTuple):
    """A counter that starts at zero and fires when it reaches its threshold."""

    name: str
    threshold: int


class Task(NamedTuple):
    """One tile of one op. Events are indices into `Plan.events`.

    The task starts once all of `waits` have fired. When its writes are visible it adds one to each
    of `signals` on its own rank and to each of `peer_signals` on rank `tile.peer`. A task that
    turns out to have no rows still signals.
    """

    op: str
    tile: Tile
    waits: tuple[int, ...] = ()
    signals: tuple[int, ...] = ()
    peer_signals: tuple[int, ...] = ()


@dataclass(frozen=True)
class Queue:
    """Tasks in the order in which workers start them.

    With `num_workers` set, worker w takes entries w, w + num_workers, and so on. With None, any
    number of workers draw the next entry from one counter, so the order must be topological.
    """

    name: str
    tasks: tuple[Task, ...]
    num_workers: int | None = None


class _Deferred[T]:
    """A field that takes its value, or a function that makes it when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, plan: object, owner: type | None = None) -> T:
        if plan is None:
            raise AttributeError(f"{self._name} has no default")
        fields = vars(plan)
        if callable(value := fields[self._name]):
            value = fields[self._name] = value()
        return value

    def __set__(self, plan: object, value: T | Callable[[], T]) -> None:
        vars(plan)[self._name] = value


@dataclass(frozen=True, eq=False)
class Plan[SpecT: Hashable]:
    """One rank's work for one pass over one block.

    Plans compare by identity, so a backend can key what it derives from one without hashing every
    task. All ranks of a group number their events alike.
    """

    block: str
    direction: Direction
    target: str
    spec: SpecT
    ops: tuple[Op, ...]
    events: _Deferred[tuple[Event, ...]] = _Deferred()
    queues: _Deferred[tuple[Queue, ...]] = _Deferred()
    rank: int = 0
    num_ranks: int = 1

    @property
    def tasks(self) -> tuple[Task, ...]:
        """Every task, queue after queue."""
        if len(self.queues) == 1:
            return self.queues[0].tasks
        return tuple(task for queue in self.queues for task in queue.tasks)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self)}


type Plans = Plan[Any] | Sequence[Plan[Any]]
"""One plan, or those of a group's ranks in order."""


def as_group(plans: Plans) -> Sequence[Plan[Any]]:
    if isinstance(plans, Plan):
        return [plans]
    if not plans:
        raise ValueError("plans is empty; pass one plan, or every rank's in order")
    return plans


def check_direction(direction: str) -> None:
    if direction not in get_args(Direction):
        raise ValueError(f"direction={direction!r} is unknown; use 'forward' or 'backward'")
