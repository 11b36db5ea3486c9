"""Records when each task waited and ran, and writes that as a Chrome trace."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tileweave_kernels.common.observe import PassRecord, global_rank, watching
from tileweave_plan import Task
from tileweave_plan.moe.graph import ON_BLOCKS, ON_EXPERTS
from tileweave_plan.sizes import ceil_div
from tileweave_plan.trace import Span, chrome_trace


class _Timeline(NamedTuple):
    """One pass on one rank, on the host's clock."""

    rank: int
    queue: str
    tasks: list[Task]
    times: list[list[int]]
    load: dict[int, int]
    """The rows of each global expert, in a forward."""


class Profile:
    """Filled in when the `profile` block ends.

    Attributes:
        spans: One for each task that ran, with times in seconds from the first.
        expert_load: The rows that each global expert got, summed over the forwards.
    """

    reads_buffers = False

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.expert_load: dict[int, int] = {}
        self._records: list[PassRecord] = []

    def record(self, run: PassRecord) -> None:
        self._records.append(run._replace(buffers=dict))

    def _timelines(self) -> list[_Timeline]:
        devices = {run.times.device for run in self._records}
        offsets = {device: _clock_offset(device) for device in devices}
        timelines = [_read(run, offsets[run.times.device]) for run in self._records]
        self._records.clear()
        return timelines

    def _merge(self, timelines: Sequence[_Timeline]) -> dict[str, Any]:
        origin = min((row[1] for line in timelines for row in line.times), default=0)
        self.spans = [
            Span(line.rank, line.queue, worker, task, *((ns - origin) / 1e9 for ns in moments))
            for line in timelines
            for task, (worker, *moments) in zip(line.tasks, line.times, strict=True)
        ]
        totals: Counter[int] = Counter()
        for line in timelines:
            totals.update(line.load)
        self.expert_load = dict(sorted(totals.items()))
        trace = chrome_trace(self.spans, {"source": "recorded", "expert_load": self.expert_load})
        trace["traceEvents"] += [
            {
                "ph": "C",
                "name": "rows of expert",
                "pid": line.rank,
                "ts": (line.times[0][1] - origin) / 1e3,
                "args": line.load,
            }
            for line in timelines
            if line.load and line.times
        ]
        return trace


@contextmanager
def profile(
    path: str | os.PathLike[str] | None = None, group: dist.ProcessGroup | None = None
) -> Iterator[Profile]:
    """Times every MoE task run inside the block, and writes a Chrome trace to `path`.

    With `group`, all its ranks must run the block. Each gets the merged result, and the first
    writes it. If the block raises, nothing is merged, and each rank writes PATH.rankN.
    """
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group={group!r} must be a process group that this rank belongs to")
    target = None if path is None else Path(path)
    if target:
        if target.is_dir():
            raise ValueError(f"path={str(target)!r} is a folder; name a file, such as trace.json")
        target.parent.mkdir(parents=True, exist_ok=True)
    result, finished = Profile(), False
    try:
        with watching(result):
            yield result
        finished = True
    finally:
        timelines = result._timelines()
        if group is not None and finished:
            everyone: list[Any] = [None] * group.size()
            dist.all_gather_object(everyone, timelines, group)
            timelines = [line for lines in everyone for line in lines]
            target = target if group.rank() == 0 else None
        elif group is not None and target:
            target = target.with_name(f"{target.name}.rank{global_rank()}")
        trace = result._merge(timelines)
        if target:
            target.write_text(json.dumps(trace))


def _clock_offset(device: torch.device) -> int:
    if device.type == "cpu":
        return 0
    from tileweave_kernels.triton.clock import host_minus_device

    return host_minus_device(device)


def _read(run: PassRecord, clock_offset: int) -> _Timeline:
    rows, times = run.rows_per_expert.tolist(), run.times.cpu().clone()
    ran = times[:, 3].nonzero().flatten().tolist()
    times[:, 1:] += clock_offset
    load = dict(enumerate(rows, run.first_expert))
    all_tasks = run.plan.tasks
    tasks = [all_tasks[index] for index in ran]
    if rows:
        tasks = _with_experts(tasks, load, run.plan.spec.split.block_rows)
    # The collective transport's tasks enclose those of the experts, so they get a row of their own.
    queue = run.plan.queues[0].name if rows else "transfers"
    forward = run.plan.direction == "forward"
    return _Timeline(global_rank(), queue, tasks, times[ran].tolist(), load if forward else {})


def _with_experts(tasks: list[Task], load: dict[int, int], block_rows: int | None) -> list[Task]:
    """Puts the global expert in the tile of each matmul, and -1 in the others."""
    experts = list(load)
    blocks = [
        expert
        for expert, rows in load.items()
        for _ in range(1 if block_rows is None else ceil_div(rows, block_rows))
    ]

    def expert_of(task: Task) -> int:
        if task.op in ON_EXPERTS:
            return experts[task.tile.expert]
        multiplies = task.op in ON_BLOCKS
        return blocks[task.tile.row] if multiplies and task.tile.row < len(blocks) else -1

    return [task._replace(tile=task.tile._replace(expert=expert_of(task))) for task in tasks]
