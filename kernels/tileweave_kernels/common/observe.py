"""Where backends report their passes, for the profiler and the debug dump.

With no observer, a pass pays one test of an empty list, and kernels are compiled without timers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave_plan import Plan


class PassRecord(NamedTuple):
    plan: Plan
    times: Tensor
    """[tasks, 4] int64: the worker, then when the task was drawn, started and ended. They are
    nanoseconds on the clock of the device that the tensor is on, or zeros for a task not run."""
    rows_per_expert: Tensor
    """Empty if the plan's tasks report the experts' work themselves."""
    first_expert: int
    """The global id of the plan's expert 0."""
    buffers: Callable[[], Mapping[str, Tensor]]
    """Returns them by their names in `plan.ops`, with the rows sorted by expert and not padded.
    "row_token", if there, is each row's token. It may be called during the report only."""


class Observer(Protocol):
    reads_buffers: bool

    def record(self, run: PassRecord) -> None: ...


observers: list[Observer] = []
_first_expert = ContextVar("first_expert", default=0)


def wanted() -> Literal["times", "buffers"]:
    """With "buffers", each must keep its own storage until the pass is reported."""
    return "buffers" if any(observer.reads_buffers for observer in observers) else "times"


def new_times(num_tasks: int, device: torch.device) -> Tensor:
    """What a kernel fills in for `report`."""
    return torch.zeros((num_tasks, 4), dtype=torch.int64, device=device)


def report(
    plan: Plan,
    times: Tensor,
    rows_per_expert: Tensor | Sequence[int] = (),
    buffers: Callable[[], Mapping[str, Tensor]] = dict,
) -> None:
    rows = torch.as_tensor(rows_per_expert).clone()
    for observer in observers:
        observer.record(PassRecord(plan, times, rows, _first_expert.get(), buffers))


@contextmanager
def experts_from(first_expert: int) -> Iterator[None]:
    """Says which global expert the plans reported inside call expert 0."""
    token = _first_expert.set(first_expert)
    try:
        yield
    finally:
        _first_expert.reset(token)


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    observers.append(observer)
    try:
        yield
    finally:
        observers.remove(observer)


@contextmanager
def paused() -> Iterator[None]:
    """Around passes that are not the caller's."""
    kept, observers[:] = observers[:], []
    try:
        yield
    finally:
        observers[:0] = kept


def global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
