"""Compiles, checks and times one candidate tiling, in a worker process of `sweep_tiles.py`."""

import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import OutOfResources

from tileweave_bench.moe.problems import SHAPES, MoeProblem, make_problem
from tileweave_kernels.common.moe import LaunchMode
from tileweave_kernels.common.moe_program import MoeProgram
from tileweave_kernels.common.status import check
from tileweave_kernels.torch.moe import TorchMoe
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.moe.stages import split_of
from tileweave_kernels.triton.offline import compile_only
from tileweave_kernels.triton.tile_table import Tiling
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec, plan_moe
from tileweave_plan.table import launch_order

Times = dict[str, float]
"""Milliseconds by op and by direction. Empty if the tiles do not fit; "failed" after an error."""
Passes = dict[str, Callable[[], tuple[Tensor, ...]]]

_DEVICE = torch.device("cuda", 0)
_REPEATS = 3
_turn: AbstractContextManager[object] = nullcontext()


class Trial(NamedTuple):
    shape: str
    tiling: Tiling
    launch: LaunchMode
    fp8: str | None = None


def join(turn: AbstractContextManager[object]) -> None:
    """Starts a worker. `turn` is the lock on the GPU."""
    global _turn
    _turn = turn
    torch.set_num_threads(1)
    torch.zeros(1, device=_DEVICE)


def run_trial(trial: Trial) -> Times:
    _, tokens, *sizes = SHAPES[trial.shape]
    spec = MoeSpec(token_bucket(tokens), *sizes, fp8=trial.fp8)
    program = TritonMoeProgram(spec, trial.tiling, trial.launch)
    try:
        with compile_only(90):
            for run in _passes(program, _meta_problem(trial.shape)).values():
                run()
        with _turn:
            times = _check_and_time(program, trial)
            torch.cuda.empty_cache()
    except OutOfResources:
        return {}
    except Exception as error:
        print(f"{trial} failed: {error!r}"[:2000], file=sys.stderr, flush=True)
        return {"failed": 1}
    return times


@cache
def _meta_problem(shape: str) -> MoeProblem:
    with _turn:
        return MoeProblem(*(torch.empty_like(t, device="meta") for t in _problem(shape)))


def _problem(shape: str) -> MoeProblem:
    return make_problem(SHAPES[shape], "even", torch.bfloat16, _DEVICE)


def _passes(program: MoeProgram, problem: MoeProblem) -> Passes:
    x, ids, weights, w1, w2, dy = problem
    inputs = {"x": x, "weights": weights, "w1": w1, "w2": w2}
    y, grads = torch.empty_like(x), {f"d{name}": torch.empty_like(t) for name, t in inputs.items()}
    kept: dict[str, Tensor] = {}

    def forward() -> tuple[Tensor, ...]:
        kept.update(program.run("forward", inputs | {"ids": ids, "y": y}))
        return (y,)

    def backward() -> tuple[Tensor, ...]:
        program.run("backward", inputs | kept | grads | {"dy": dy})
        return (*grads.values(),)

    return {"forward": forward, "backward": backward}


def _fingerprints(passes: Passes) -> list[Tensor]:
    """The row sums of every result, which are small enough to keep."""
    return [t.sum(-1, dtype=torch.float32) for run in passes.values() for t in run()]


@cache
def _expected(spec: MoeSpec, shape: str) -> list[Tensor]:
    return _fingerprints(_passes(TorchMoe().program(spec, _DEVICE, "auto"), _problem(shape)))


@torch.no_grad()
def _check_and_time(program: TritonMoeProgram, trial: Trial) -> Times:
    expected = _expected(program.spec, trial.shape)
    passes = _passes(program, _problem(trial.shape))
    for found, wanted in zip(_fingerprints(passes), expected, strict=True):
        if not (found - wanted).norm() < 2e-2 * wanted.norm():
            raise RuntimeError("its results differ from the torch backend's")
    times: Times = {}
    for direction, run in passes.items():
        split = split_of(program.tiling, program.spec.activation.arity)
        plan = plan_moe(program.spec, split, direction)
        ops = launch_order(plan) if trial.launch == "staged" else []
        samples = zip(*_launch_ms(run), strict=True)
        sorting = 3 * (direction == "forward")  # The routing's kernels do not depend on the tiles.
        medians = list(map(statistics.median, samples))[sorting:]
        after_weights = medians[2:] if trial.fp8 else medians  # Each matrix's cast comes first.
        times |= dict(zip(ops, after_weights, strict=False)) | {direction: sum(medians)}
    check()
    return times


def _launch_ms(run: Callable[[], object]) -> list[list[float]]:
    """For each of several runs, the time of each kernel."""
    events: list[torch.cuda.Event] = []

    def mark(_: object) -> None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    hooks = (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook)
    torch.cuda._sleep(5_000_000)  # Lets the host get ahead of the device.
    for hook in hooks:
        hook.add(mark)
    for _ in range(_REPEATS):
        run()
    for hook in hooks:
        hook.remove(mark)
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(events[::2], events[1::2], strict=True)]
    size = len(times) // _REPEATS
    return [times[first : first + size] for first in range(0, len(times), size)]
