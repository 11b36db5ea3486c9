"""Collects a drawn queue's tasks and derives each event's threshold from its producers."""

from collections.abc import Iterable

from tileweave_plan.model import Event, Queue, Task, Tile


class PlanBuilder:
    """Takes tasks in running order, with events given by name."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._indices: dict[str, int] = {}
        self._thresholds: list[int] = []

    def add(
        self, op: str, tiles: Iterable[Tile], waits: Iterable[str] = (), signals: Iterable[str] = ()
    ) -> None:
        """Appends one task per tile. All of them wait for, and signal, the same events."""
        awaited = tuple(map(self._index, waits))
        signalled = tuple(map(self._index, signals))
        tasks = [Task(op, tile, awaited, signalled) for tile in tiles]
        self._tasks += tasks
        for event in signalled:
            self._thresholds[event] += len(tasks)

    def events(self) -> tuple[Event, ...]:
        return tuple(map(Event, self._indices, self._thresholds))

    def queues(self) -> tuple[Queue, ...]:
        return (Queue("workers", tuple(self._tasks)),)

    def _index(self, name: str) -> int:
        if name not in self._indices:
            self._indices[name] = len(self._thresholds)
            self._thresholds.append(0)
        return self._indices[name]
