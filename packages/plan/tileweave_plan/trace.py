"""Timelines, simulated or recorded, and their Chrome trace."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tileweave_plan.model import Task

TRACE_VERSION = 1


class Span(NamedTuple):
    """One task on one worker. Times are in seconds: it waits from `waiting` until `start`."""

    rank: int
    queue: str
    worker: int
    task: Task
    waiting: float
    start: float
    end: float


def chrome_trace(spans: Iterable[Span], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What Perfetto and chrome://tracing open, as JSON: a process a rank, a thread a worker."""
    spans = list(spans)
    workers = sorted({(span.rank, span.queue, span.worker) for span in spans})
    threads = {worker: thread for thread, worker in enumerate(workers)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        for rank in sorted({rank for rank, _, _ in workers})
    ]
    for (rank, queue, worker), thread in threads.items():
        name = {"name": f"{queue} {worker}"}
        events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": thread, "args": name})
    events += [
        {
            "ph": "X",
            "name": span.task.op,
            "cat": span.queue,
            "pid": span.rank,
            "tid": threads[span.rank, span.queue, span.worker],
            "ts": span.start * 1e6,
            "dur": (span.end - span.start) * 1e6,
            "args": {**span.task.tile._asdict(), "wait_us": (span.start - span.waiting) * 1e6},
        }
        for span in spans
    ]
    return {
        "traceEvents": events,
        "displayTimeUnit": "ms",
        "otherData": {"version": TRACE_VERSION, **metadata},
    }
