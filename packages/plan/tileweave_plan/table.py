"""A plan's tasks as the packed int32 records that compiled workers read.

A plan of half a million tasks is built as such a table, by array operations. It makes `Task`s of
the records only when somebody reads them.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tileweave_plan.model import Direction, Event, Op, Plan, Queue, Task, Tile

WAIT = np.dtype([("counter", "i4"), ("threshold", "i4"), ("per_block", "i4")])
"""It is over at a count of `threshold`, plus `per_block` for each block in use."""

TASK = np.dtype(
    [
        ("op", "i4"),  # Its position among the ops, or -1 for a task that only signals.
        *((axis, "i4") for axis in Tile._fields),
        ("block", "i4"),  # The task is left out while this block is empty; -1 for never.
        ("waits", WAIT, (2,)),
        ("signals", "i4", (2,)),
        ("peer_signals", "i4", (1,)),
    ]
)
"""Counter e + 1 is event e. Counter 0 hands out tickets, so here it means none."""

_tables: WeakKeyDictionary[Plan[Any], np.ndarray] = WeakKeyDictionary()


def task_table(plan: Plan[Any]) -> np.ndarray:
    """A `TASK` for each task of a plan whose workers draw from one queue. Do not change it."""
    if plan not in _tables:
        (queue,), codes = plan.queues, {op.name: code for code, op in enumerate(plan.ops)}
        table = np.zeros(len(queue.tasks), TASK)
        for record, task in zip(table, queue.tasks, strict=True):
            record["op"] = codes[task.op]
            for axis, index in task.tile._asdict().items():
                record[axis] = index
            for kind, counters in _counters(record).items():
                events = getattr(task, kind)
                counters[: len(events)] = np.add(events, 1)
        _finish(plan, table)
    return _tables[plan]


def ops_before(plan: Plan[Any]) -> dict[str, set[str]] | None:
    """For each op, all that its events may order before it. None if the plan has no table yet."""
    if (table := _tables.get(plan)) is None:
        return None
    signallers = np.zeros(len(plan.events) + 1, np.int64)
    for counters in (*table["signals"].T, *table["peer_signals"].T):
        np.bitwise_or.at(signallers, counters, 1 << table["op"].astype(np.int64))
    signallers[0] = 0
    direct = np.zeros(len(plan.ops), np.int64)
    for counters in table["waits"]["counter"].T:
        np.bitwise_or.at(direct, table["op"], signallers[counters])
    reach = (direct[:, None] >> np.arange(len(direct)) & 1).astype(bool)
    for _ in plan.ops:
        reach |= reach @ reach
    names = np.array([op.name for op in plan.ops])
    return {op.name: set(names[row].tolist()) for op, row in zip(plan.ops, reach, strict=True)}


def launch_order(plan: Plan[Any]) -> list[str]:
    """The ops in an order in which one launch for each satisfies every event."""
    task_table(plan)
    before, names = ops_before(plan) or {}, [op.name for op in plan.ops]
    earliest_first = sorted(names, key=lambda op: len(before[op]))
    needed = (op for last in names for op in earliest_first if op == last or op in before[last])
    return [*dict.fromkeys(needed)]


def in_two(plan: Plan[Any], later: Collection[str]) -> tuple[Plan[Any], Plan[Any]]:
    """The plan less some ops that signal nothing, and those as a plan to run once it has ended."""

    def part(is_later: bool) -> Plan[Any]:
        chosen, table = (
            np.array([(op.name in later) == is_later for op in plan.ops]),
            task_table(plan),
        )
        table, ops = table[chosen[table["op"]]], tuple(compress(plan.ops, chosen))
        table["op"] = (chosen.cumsum() - 1)[table["op"]]
        if is_later:
            assert not any(table[kind].any() for kind in ("signals", "peer_signals"))
            table["waits"] = 0
        events, queues = () if is_later else plan.events, partial(_queues, table, ops)
        result = Plan(plan.block, plan.direction, plan.target, plan.spec, ops, events, queues)
        _finish(result, table)
        return result

    return part(False), part(True)


class Run(NamedTuple):
    """Tasks of one op, with an entry for each in every array."""

    op: str
    turns: np.ndarray
    tile: Mapping[str, np.ndarray]
    subjects: np.ndarray | int
    """What {} stands for in the name of an event."""
    waits: Sequence[str] = ()
    signals: Sequence[str] = ()
    peer_signals: Sequence[str] = ()


class TableBuilder:
    """As `PlanBuilder`, but for whole runs of tasks."""

    def __init__(self, ops: tuple[Op, ...]) -> None:
        self._ops, self._codes = ops, {op.name: code for code, op in enumerate(ops)}
        self._parts: list[np.ndarray] = []
        self._patterns: dict[str, int] = {}

    def interleave(self, steps: Sequence[Sequence[Run]], lag: int = 0) -> None:
        """Appends the runs' tasks turn by turn, with each step `lag` turns behind the last."""
        runs = [(run, place * lag) for place, step in enumerate(steps) for run in step]
        order = np.concatenate([run.turns + delay for run, delay in runs]).argsort(kind="stable")
        words = np.concatenate([words_of(self._records(run)) for run, _ in runs])
        self._parts.append(words[order])

    def plan[SpecT: Hashable](
        self, block: str, direction: Direction, target: str, spec: SpecT, rank: int, num_ranks: int
    ) -> Plan[SpecT]:
        """Events are numbered by their first mention. Those that peers signal come first, so that
        their numbers do not follow a rank's lag. A rank gets as many signals as it sends."""
        table = np.concatenate(self._parts).view(TASK).ravel()
        mentions = np.concatenate([*_counters(table).values()], 1).ravel()
        mentions = mentions[mentions > 0]
        first = np.full(mentions.max() + 1, len(mentions))
        np.minimum.at(first, mentions, np.arange(len(mentions)))
        remote = np.setdiff1d(table["peer_signals"], [0])
        first[remote] = remote - len(first)
        keys = first.argsort()[: np.count_nonzero(first < len(mentions))]
        numbers = np.zeros(len(first), np.int32)
        numbers[keys] = np.arange(len(keys)) + 1
        for counters in _counters(table).values():
            counters[:] = numbers[counters]
        signals = np.concatenate([table["signals"], table["peer_signals"]], 1)
        _, *thresholds = np.bincount(signals.ravel(), minlength=len(keys) + 1).tolist()
        patterns = {number: pattern for pattern, number in self._patterns.items()}
        names = [patterns[key % _PATTERNS].format(key // _PATTERNS) for key in keys.tolist()]
        events, queues = tuple(map(Event, names, thresholds)), partial(_queues, table, self._ops)
        plan = Plan(block, direction, target, spec, self._ops, events, queues, rank, num_ranks)
        _finish(plan, table)
        return plan

    def _records(self, run: Run) -> np.ndarray:
        """Until `plan` numbers them, events go by a key made of their pattern and subject."""
        records = np.zeros(len(run.turns), TASK)
        records["op"] = self._codes[run.op]
        for axis, indices in run.tile.items():
            records[axis] = indices
        for kind, counters in _counters(records).items():
            for place, pattern in enumerate(dict.fromkeys(getattr(run, kind))):
                number = self._patterns.setdefault(pattern, len(self._patterns) + 1)
                assert number < _PATTERNS
                counters[:, place] = number + _PATTERNS * run.subjects * ("{}" in pattern)
        return records


_PATTERNS = 32


def words_of(table: np.ndarray) -> np.ndarray:
    """The same memory as a matrix of int32."""
    return table.view(np.int32).reshape(len(table), TASK.itemsize // 4)


def word_of(name: str) -> int:
    """The column of `words_of` that holds a field of a task, or of its first wait."""
    (record,) = np.arange(TASK.itemsize // 4, dtype=np.int32).view(TASK)
    return int((record["waits"] if name in (WAIT.names or ()) else record)[name].flat[0])


def _counters(records: Any) -> dict[str, np.ndarray]:
    return {
        "waits": records["waits"]["counter"],
        "signals": records["signals"],
        "peer_signals": records["peer_signals"],
    }


def _finish(plan: Plan[Any], table: np.ndarray) -> None:
    thresholds = np.array([0, *(event.threshold for event in plan.events)])
    table["waits"]["threshold"], table["block"] = thresholds[table["waits"]["counter"]], -1
    _tables[plan] = table


def _queues(table: np.ndarray, ops: tuple[Op, ...]) -> tuple[Queue, ...]:
    def events(counters: np.ndarray) -> list[tuple[int, ...]]:
        rows = [*map(tuple, counters.tolist())]
        shared = {row: tuple(counter - 1 for counter in row if counter) for row in set(rows)}
        return [shared[row] for row in rows]

    names = [ops[code].name for code in table["op"].tolist()]
    tiles = map(Tile, *(table[axis].tolist() for axis in Tile._fields))
    return (
        Queue("workers", tuple(map(Task, names, tiles, *map(events, _counters(table).values())))),
    )
