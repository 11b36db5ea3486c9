"""Proves that the plans of a group of ranks finish, and compute the same whatever their timing."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice
from typing import Any, Literal, NamedTuple

from tileweave_plan.accesses import Accesses, Band, Use
from tileweave_plan.geometry import geometry_of
from tileweave_plan.model import Plan, Plans, as_group
from tileweave_plan.order import HappensBefore

_MOST_PROBLEMS = 12


class Problem(NamedTuple):
    kind: Literal["structure", "threshold", "deadlock", "coverage", "read", "race"]
    message: str


class UnsafePlanError(ValueError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = tuple(problems)
        lines = [f"  {kind}: {message}" for kind, message in problems]
        super().__init__("\n".join(["the plan is not safe to run:", *lines]))


def verify(plans: Plans) -> None:
    """Takes the plans of all ranks, in rank order. Raises `UnsafePlanError`, naming the tasks."""
    plans = as_group(plans) if plans else []
    _raise_any(structure_problems(plans))
    accesses = Accesses(plans)
    _raise_any(event_problems(accesses.order))
    written = dict.fromkeys(name for op in plans[0].ops for name in op.writes)
    _raise_any(chain.from_iterable(buffer_problems(accesses, b, accesses.uses(b)) for b in written))


def _raise_any(problems: Iterator[Problem]) -> None:
    if found := list(islice(problems, _MOST_PROBLEMS)):
        raise UnsafePlanError(found)


def structure_problems(plans: Sequence[Plan[Any]]) -> Iterator[Problem]:
    """What must hold before the plans can even be run on paper."""
    ranks = [(plan.rank, plan.num_ranks) for plan in plans]
    if not plans or ranks != [(rank, len(plans)) for rank in range(len(plans))]:
        yield Problem("structure", f"expected every rank in order, got (rank, of) = {ranks[:8]}")
        return
    shared = [(p.spec, p.direction, p.ops, [event.name for event in p.events]) for p in plans]
    for plan in plans:
        if shared[plan.rank] != shared[0]:
            message = f"ranks 0 and {plan.rank} differ in their spec, direction, ops or events"
            yield Problem("structure", message)
        faults = chain(malformed_parts(plan), _misplaced_tasks(plan))
        yield from (Problem("structure", message) for message in faults)


def _misplaced_tasks(plan: Plan[Any]) -> Iterator[str]:
    """What no footprint shows: a task on the wrong kind of core, or a pass that never ends."""
    queues = {op.name: "cube" if op.unit == "cube" else "vector" for op in plan.ops}
    for queue in (queue for queue in plan.queues if queue.name in ("cube", "vector")):
        for position, task in enumerate(queue.tasks):
            if (needed := queues.get(task.op, queue.name)) != queue.name:
                place = f"{queue.name}[{position}] of rank {plan.rank}"
                yield f"{task.op} at {place} needs a {needed} core"
    if "terminate" in queues and (count := [t.op for t in plan.tasks].count("terminate")) != 1:
        yield f"rank {plan.rank} has {count} terminate tasks, and needs one"


def malformed_parts(plan: Plan[Any]) -> Iterator[str]:
    if unknown := {b for op in plan.ops for b in op.writes} - geometry_of(plan).buffers.keys():
        yield f"rank {plan.rank} writes {sorted(unknown)}, which no such plan has"
    ops, events = {op.name for op in plan.ops}, frozenset(range(len(plan.events)))
    for queue in plan.queues:
        if queue.num_workers is not None and queue.num_workers < 1:
            yield f"queue {queue.name} of rank {plan.rank} has {queue.num_workers} workers"
        for position, (op, tile, waits, signals, peer_signals) in enumerate(queue.tasks):
            if op not in ops:
                fault = "is not an op of the plan"
            elif not events.issuperset(waits + signals + peer_signals):
                fault = f"names an event outside [0, {len(events)})"
            elif not 0 <= tile.peer < plan.num_ranks:
                fault = f"names peer {tile.peer}, outside [0, {plan.num_ranks})"
            else:
                continue
            yield f"{op} at {queue.name}[{position}] of rank {plan.rank} {fault}"


def event_problems(order: HappensBefore) -> Iterator[Problem]:
    for counter, threshold in enumerate(order.thresholds):
        if threshold != (count := order.num_producers[counter]):
            producer = next((n for n, given in enumerate(order.signals) if counter in given), None)
            such_as = "" if producer is None else f", such as {order.describe(producer)}"
            yield Problem(
                "threshold",
                f"{order.describe_counter(counter)} fires at {threshold} signals, "
                f"but its producers give {count}{such_as}",
            )
    for node in _blocking_cycle(order):
        counter = order.blocked[node]
        yield Problem(
            "deadlock",
            f"{order.describe(node)} waits for {order.describe_counter(counter)}, "
            f"which stops at {order.counts[counter]} of {order.thresholds[counter]}",
        )


def _blocking_cycle(order: HappensBefore) -> list[int]:
    """Blocked tasks that each hold up a producer of the one before: the cause, not its victims."""
    holder = {
        counter: head
        for head in order.blocked
        for node in order.rest_of_worker(head)
        for counter in order.signals[node]
    }
    path: dict[int, int] = {}
    node = min(order.blocked, default=None)
    while node is not None and node not in path:
        path[node] = len(path)
        node = holder.get(order.blocked[node])
    return list(path)[-1 if node is None else path[node] :]


def buffer_problems(accesses: Accesses, buffer: str, uses: list[Use]) -> Iterator[Problem]:
    """The ops that make a buffer must fill it once between them. One that updates it, alone."""
    readers = {use.op for use in uses if not use.writing}
    writes = [use for use in uses if use.writing]
    makers = [use for use in writes if use.op not in readers]
    fills = [[use] for use in writes if use.op in readers] + [makers] * bool(makers)
    for fill in fills:
        bands = sorted(band for use in fill for band in use.bands)
        if fault := _tiling_fault(accesses, buffer, bands):
            yield Problem("coverage", f"{' and '.join(use.op for use in fill)}: {fault}")
            return
    for earlier, later in combinations(uses, 2):
        if (earlier.writing or later.writing) and (pair := accesses.unordered(earlier, later)):
            first, second = map(accesses.order.describe, pair)
            yield Problem(
                "race" if later.writing else "read",
                f"{second} may {'write' if later.writing else 'read'} {buffer} before "
                f"{first} has {'written' if earlier.writing else 'read'} it",
            )


def _tiling_fault(accesses: Accesses, buffer: str, bands: list[Band]) -> str | None:
    _, height, width, _ = accesses.buffers[buffer]
    describe, end = accesses.order.describe, height * len(accesses.geometries)

    def place(row: int, column: int) -> str:
        return f"{buffer} of rank {row // height} at row {row % height}, column {column}"

    row, node = 0, 0
    for start, stop, cells in bands:
        if start < 0 or stop > end:
            return f"{describe(cells[0][1])} writes outside {buffer}"
        if start > row:
            return f"no task writes {place(row, 0)}; the next is {describe(cells[0][1])}"
        column = 0
        for (left, right), writer in sorted(cells):
            if start < row or left < column:
                return f"{describe(node)} and {describe(writer)} both write {place(start, left)}"
            if left > column:
                break
            column, node = right, writer
        if column != width:
            return f"no task writes {place(start, column)}, beside {describe(cells[0][1])}"
        row = stop
    return None if row == end else f"no task writes {place(row, 0)}"
