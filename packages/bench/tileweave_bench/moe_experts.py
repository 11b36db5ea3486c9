"""`tileweave bench moe --other-experts`: what biases and another activation cost beside SwiGLU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import tileweave
from tileweave import Activation
from tileweave_bench.moe_check import largest_error
from tileweave_bench.moe_problems import MoeProblem, MoeShape, make_problem, seeded
from tileweave_bench.report import Result
from tileweave_bench.roster import OURS, Roster
from tileweave_kernels.reference.moe import moe_reference

KINDS = {
    "gpt-oss": Activation(limit=7, alpha=1.702, offset=1, interleaved=True),
    "geglu": Activation("geglu"),
    "gelu": Activation("gelu"),
}
PLAIN = "swiglu"


def measure(
    case: str, shape: MoeShape, kind: str, dtype: torch.dtype, device: torch.device, rounds: int
) -> list[Result]:
    roster, activation = Roster(case, device), KINDS[kind]
    problem, biases = _problem(shape, activation, dtype, device)

    def step(moe: Any, given: MoeProblem, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        call = partial(moe, activation=activation, gate_up_bias=first, down_bias=second)
        return given.step(call, (first, second, *given.leaves))

    ours, error = partial(step, tileweave.mega_moe, problem, *biases), 0.0
    with roster.attempt(OURS):
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        exact = [
            t.detach().to(wide).requires_grad_() if t.is_floating_point() else t
            for t in (*problem, *biases)
        ]
        error = largest_error(ours(), step(moe_reference, MoeProblem(*exact[:6]), *exact[6:]))
        del exact
        roster.judge_error(OURS, error, dtype)
    plain = partial(make_problem(shape, "even", dtype, device).step, tileweave.mega_moe)
    step_ms = roster.median_ms({OURS: ours, PLAIN: plain}, rounds)
    tileweave.check()
    figures = {name: {"step_ms": ms} for name, ms in step_ms.items()}
    if len(figures) == 2:
        figures[OURS] |= {"times_swiglu": step_ms[OURS] / step_ms[PLAIN], "error": error}
    return [Result(case, *row) for row in figures.items()] + roster.absentees()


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
    problem = problem._replace(gate_up_weight=first.requires_grad_())
    return problem, [bias.requires_grad_() for bias in biases]
