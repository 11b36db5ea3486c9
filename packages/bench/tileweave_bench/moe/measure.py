"""Checks and times the expert FFN's contenders on one problem."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

import tileweave
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.timing import SelfTimed, Work, median_ms, peak_bytes, saved_bytes
from tileweave_bench.moe.peers import Moe, step_of
from tileweave_bench.moe.problems import (
    MoeProblem,
    MoeShape,
    expected_results,
    largest_error,
    make_problem,
)

Passes = tuple[Work | SelfTimed, Work | SelfTimed | None]
"""The forward alone, and the step if there is a backward."""


def check(
    comparison: Comparison,
    name: str,
    build: Callable[[], Moe],
    problem: MoeProblem,
    expected: Sequence[Tensor],
    limit: torch.dtype | float,
) -> dict[str, Passes]:
    """Records a contender's error and memory. Returns its passes, unless it is dropped."""
    with comparison.attempt(name):
        moe = build()
        forward, step = partial(moe, *problem[:5]), step_of(moe, problem)
        error = largest_error(step(), expected)
        tileweave.check()
        comparison.check(name, error, limit)
        x, ids, _, gate_up, down, _ = problem
        kept, z_size = saved_bytes(forward, [gate_up, down]), ids.numel() * gate_up.shape[1]
        comparison.figures[name] |= {
            "kept_mib": kept / 2**20,
            "kept_ratio": kept / (x.nbytes + z_size * x.itemsize),
            "peak_mib": peak_bytes(step, comparison.device) / 2**20,
        }
        return {name: (forward, step)}
    return {}


def time_passes(
    comparison: Comparison, shape: MoeShape, passes: Mapping[str, Passes], rounds: int
) -> None:
    comparison.time("forward_ms", {name: each[0] for name, each in passes.items()}, rounds)
    if shape.has_backward:
        comparison.time(
            "step_ms", {name: step for name, (_, step) in passes.items() if step}, rounds
        )
    tileweave.check()
    for figures in comparison.figures.values():
        if not shape.has_backward and "forward_ms" in figures:
            figures["step_ms"] = figures["forward_ms"]
        if "step_ms" in figures:
            figures["tflops"] = shape.operations / figures["step_ms"] / 1e9


def measure_scaling(
    shape: MoeShape, scale: int, dtype: torch.dtype, rounds: int, comparison: Comparison
) -> None:
    """Our time and peak on `scale` times the tokens, as multiples of those on `shape`."""
    device, larger = comparison.device, shape._replace(num_tokens=scale * shape.num_tokens)
    with comparison.attempt(OURS):
        large = make_problem(larger, "even", dtype, device)
        # Our step comes first, so that its peak and the reference's results are not held at once.
        error = largest_error(large.step(tileweave.mega_moe), expected_results(large, scale))
        comparison.check(OURS, error, dtype)
        torch.cuda.empty_cache()
        problems = {"large": large, "base": make_problem(shape, "even", dtype, device)}
        steps = {name: partial(each.step, tileweave.mega_moe) for name, each in problems.items()}
        ms = median_ms(steps, device, min(rounds, 5))
        peak = {name: peak_bytes(step, device) for name, step in steps.items()}
        tileweave.check()
        comparison.figures[OURS] |= {
            "time_ratio": ms["large"] / ms["base"],
            "peak_ratio": peak["large"] / peak["base"],
        }
