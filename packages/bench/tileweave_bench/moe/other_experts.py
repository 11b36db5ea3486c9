"""`tileweave bench moe --other-experts`: what biases and another activation cost beside SwiGLU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tileweave
from tileweave import Activation
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.results import OURS
from tileweave_bench.moe.problems import (
    MoeProblem,
    MoeShape,
    largest_error,
    make_problem,
    reference_dtype,
    seeded,
)
from tileweave_kernels.reference.moe import moe_reference

KINDS = {
    "gpt-oss": Activation(limit=7, alpha=1.702, offset=1, interleaved=True),
    "geglu": Activation("geglu"),
    "gelu": Activation("gelu"),
}


def measure(
    shape: MoeShape, kind: str, dtype: torch.dtype, rounds: int, comparison: Comparison
) -> None:
    activation, device = KINDS[kind], comparison.device
    problem, biases = _problem(shape, activation, dtype, device)

    def step(moe: Any, given: MoeProblem) -> Callable[[], tuple[Tensor, ...]]:
        first, second = (bias.detach().to(given.x.dtype).requires_grad_() for bias in biases)
        call = partial(moe, activation=activation, gate_up_bias=first, down_bias=second)
        return partial(given.step, call, (first, second, *given.leaves))

    ours = step(tileweave.mega_moe, problem)
    with comparison.attempt(OURS):
        error = largest_error(ours(), step(moe_reference, problem.to(reference_dtype(dtype)))())
        comparison.check(OURS, error, dtype)
    plain = partial(make_problem(shape, "even", dtype, device).step, tileweave.mega_moe)
    comparison.time("step_ms", {OURS: ours, "swiglu": plain}, rounds)
    tileweave.check()


def _problem(
    shape: MoeShape, activation: Activation, dtype: torch.dtype, device: torch.device
) -> tuple[MoeProblem, list[Tensor]]:
    """With SwiGLU's routes and as many weights: without a gate, an expert is half as wide again."""
    width = 3 * shape.intermediate_size // (activation.arity + 1)
    problem = make_problem(shape._replace(intermediate_size=width), "even", dtype, device)
    first = problem.gate_up_weight.detach()[:, : activation.arity * width].contiguous()
    biases = [
        weight.new_empty(weight.shape[:2]).normal_(0, 0.1, generator=seeded(device, 1))
        for weight in (first, problem.down_weight)
    ]
    return problem._replace(gate_up_weight=first.requires_grad_()), biases
