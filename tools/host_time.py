"""Times the host's part of a `triton` step, on a machine with no GPU.

Triton's own launcher runs, down to a CUDA driver that does nothing. The times therefore leave out
the real driver's work and the GPU's.

    PYTHONPATH=testing python tools/host_time.py
"""

import gc
import timeit
from collections.abc import Callable

import torch

import tileweave
from tileweave_bench.moe.problems import SHAPES
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.null_cuda import null_cuda

type Step = Callable[[], object]

NUM_BATCHES, BATCH_SIZE = 1000, 10


def moe_step() -> Step:
    """On one token: the host's work does not grow with their number, but a CPU's allocations do."""
    _, _, hidden, width, num_experts, top_k = SHAPES["small-batch"]
    shapes = ((1, hidden), (num_experts, 2 * width, hidden), (num_experts, hidden, width))
    x, w1, w2 = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    ids, weights = torch.zeros(1, top_k, dtype=torch.int64), torch.rand(1, top_k).requires_grad_()
    main_grads, dy = [torch.empty(weight.shape) for weight in (w1, w2)], x.detach()

    def step() -> None:
        y = tileweave.mega_moe(x, ids, weights, w1, w2, backend="triton", main_grads=main_grads)
        y.backward(dy)
        x.grad = weights.grad = None

    return step


def mhc_step(shifted: bool) -> Step:
    case = mhc_case(1, 256, shifted=shifted, dtype=torch.bfloat16)
    leaves = [x.requires_grad_() for x in case.inputs if x is not None]
    return lambda: torch.autograd.grad(
        tileweave.mega_mhc(*case.inputs, backend="triton"), leaves, tuple(case.grads)
    )


def fastest_microseconds(step: Step) -> float:
    batches = timeit.repeat(step, gc.enable, repeat=NUM_BATCHES, number=BATCH_SIZE)
    return min(batches) / BATCH_SIZE * 1e6


def main() -> None:
    torch.set_num_threads(1)
    with null_cuda() as cuda:
        steps = {"MoE": moe_step(), "mHC, shifted": mhc_step(True), "mHC, classic": mhc_step(False)}
        for name, step in steps.items():
            with cuda.recording() as launches:
                step()
            print(f"{name}: {len(launches)} launches, {fastest_microseconds(step):.0f} µs a step")


if __name__ == "__main__":
    main()
