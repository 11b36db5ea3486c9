"""Time inside a kernel: the GPU's nanosecond timer, or the host's under the interpreter."""

import time
from typing import Any

import torch
import triton
import triton.language as tl

from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.launcher import through_triton

WORKER, DRAWN, STARTED, ENDED = map(tl.constexpr, range(4))

if interpreting():

    def now() -> tl.tensor:
        return tl.full((), time.time_ns(), tl.int64)

    def nap() -> None:
        time.sleep(1e-3)

    def multiprocessor() -> Any:
        return 0

else:

    @triton.jit
    def now() -> tl.tensor:
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def nap() -> None:
        tl.inline_asm_elementwise("nanosleep.u32 64;", "=r", [], tl.int32, is_pure=False, pack=1)

    @triton.jit
    def multiprocessor() -> Any:
        return tl.extra.cuda.smid()


@triton.jit
def stamp(times: tl.tensor, task: tl.tensor, MOMENT: tl.constexpr) -> None:
    """Notes the time in a task's row of `observe.new_times`. With None it compiles to nothing."""
    if times is not None:
        tl.store(times + 4 * task + MOMENT, now())


@triton.jit
def stamp_drawn(times: tl.tensor, task: tl.tensor, worker: tl.tensor) -> None:
    if times is not None:
        tl.store(times + 4 * task + WORKER, worker)
        stamp(times, task, DRAWN)


@triton.jit
def _read_timer(result: tl.tensor) -> None:
    tl.store(result, now())


def host_minus_device(device: torch.device) -> int:
    """What to add to a GPU's timer to get `time.time_ns()`, to within a launch's latency."""
    result = torch.zeros(1, dtype=torch.int64, device=device)
    differences = []
    with torch.cuda.device(device):
        for _ in range(5):
            through_triton(_read_timer, (1,), result)
            torch.cuda.synchronize()
            differences.append(time.time_ns() - int(result))
    return min(differences)
