"""Lays the tasks' footprints over each other, and asks happens-before about those that meet."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import and_
from typing import Any, NamedTuple

from tileweave_plan.footprints import Interval
from tileweave_plan.geometry import geometry_of
from tileweave_plan.model import Plan
from tileweave_plan.order import HappensBefore

type _Cell = tuple[Interval, int]
"""Columns, and the node that touches them."""


class Band(NamedTuple):
    """The tasks of one op that touch the same rows. Ranks' buffers are stacked."""

    start: int
    stop: int
    cells: list[_Cell]


class Use(NamedTuple):
    """All that one op reads, or writes, of one buffer."""

    op: str
    writing: bool
    bands: list[Band]


class Accesses:
    def __init__(self, plans: Sequence[Plan[Any]]) -> None:
        self.order = HappensBefore(plans)
        self.geometries = [geometry_of(plan) for plan in plans]
        self.buffers = self.geometries[0].buffers
        self.ops = plans[0].ops
        self._nodes = defaultdict[str, list[int]](list)
        for node, task in enumerate(self.order.tasks):
            self._nodes[task.op].append(node)

    def uses(self, buffer: str) -> list[Use]:
        """In the order of the ops, with an op's read before its write."""
        return [
            Use(op.name, writing, self._bands(op.name, buffer, writing))
            for op in self.ops
            for writing, names in ((False, op.reads), (True, op.writes))
            if buffer in names
        ]

    def _bands(self, op: str, buffer: str, writing: bool) -> list[Band]:
        height, tasks, ranks = self.buffers[buffer].num_rows, self.order.tasks, self.order.ranks
        cells = defaultdict[Interval, list[_Cell]](list)
        for node in self._nodes[op]:
            rank, rows, columns = self.geometries[ranks[node]].region(tasks[node], buffer, writing)
            if rows[0] < rows[1] and columns[0] < columns[1]:
                cells[rank * height + rows[0], rank * height + rows[1]].append((columns, node))
        return [Band(*rows, cells[rows]) for rows in sorted(cells)]

    def unordered(self, earlier: Use, later: Use) -> tuple[int, int] | None:
        """Two tasks that touch the same values although the first may not have ended.

        One of the uses is a write whose bands do not overlap.
        """
        order = self.order
        after = [reduce(and_, [order.after[n] for _, n in band.cells]) for band in earlier.bands]
        before = [reduce(and_, [order.before[n] for _, n in band.cells]) for band in later.bands]
        if earlier.writing:
            pairs = _meetings(earlier.bands, later.bands)
        else:
            pairs = ((read, write) for write, read in _meetings(later.bands, earlier.bands))
        for first, second in pairs:
            # Nearly always, one event stands between the two bands.
            if after[first] & before[second]:
                continue
            for (ours, a), (theirs, b) in product(
                earlier.bands[first].cells, later.bands[second].cells
            ):
                meet = ours[0] < theirs[1] and theirs[0] < ours[1]
                if meet and a != b and not order.precedes(a, b):
                    return a, b
        return None


def _meetings(disjoint: list[Band], others: list[Band]) -> Iterator[tuple[int, int]]:
    """Indices of the bands that share a row."""
    stops = [band.stop for band in disjoint]
    for other, (start, stop, _) in enumerate(others):
        index = bisect_right(stops, start)
        while index < len(disjoint) and disjoint[index].start < stop:
            yield index, other
            index += 1
