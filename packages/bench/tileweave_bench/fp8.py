"""`tileweave bench fp8`: FP8 experts beside our BF16 ones and Transformer Engine's FP8."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

import tileweave
from tileweave_bench.arguments import use_tile_table
from tileweave_bench.cases import Case, run_cases
from tileweave_bench.moe import parse_shape
from tileweave_bench.moe_check import expected_results, largest_error
from tileweave_bench.moe_peers import Moe, TransformerEngineFp8, obstacle, step_of
from tileweave_bench.moe_problems import (
    CPU_SHAPES,
    ROUTINGS,
    WIDE_SHAPES,
    MoeProblem,
    MoeShape,
    make_problem,
)
from tileweave_bench.report import Result
from tileweave_bench.roster import OURS, Roster
from tileweave_bench.targets import fp8_targets
from tileweave_bench.timing import peak_bytes
from tileweave_kernels.reference.accuracy import FP8_TOLERANCE, TOLERANCE
from tileweave_kernels.reference.fp8 import fp8_reference
from tileweave_recipes.commands.arguments import count

BF16, PEER = f"{OURS} bf16", "transformer_engine"
_DTYPE = torch.bfloat16
_PEER_TOLERANCE = 0.15
"""It quantises at other places, so only exact maths can judge it. FP8 is 6 to 9% off that."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("tileweave bench fp8", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, help="as for bench moe")
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=count, default=9)
    add("--tile-table", type=Path)
    add("--output-dir", type=Path, default=Path("outputs/bench"))
    args = parser.parse_args(argv)
    device = torch.device(args.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    use_tile_table(parser, args.tile_table)
    shapes, cases = args.shapes or (WIDE_SHAPES if device.type == "cuda" else CPU_SHAPES[:1]), []
    for shape, routing in product(shapes, args.routings):
        name, make = (
            f"{shape.name} {routing}",
            partial(make_problem, shape, routing, _DTYPE, device),
        )
        measure = partial(_measure, name, shape, make, args.rounds)
        targets = fp8_targets(shape, device, PEER)
        cases.append(Case(name, torch.set_grad_enabled(shape.has_backward)(measure), targets))
    return run_cases("fp8", cases, device, _DTYPE, args.output_dir, ["transformer-engine"])


def _measure(
    case: str, shape: MoeShape, make: Callable[[], MoeProblem], rounds: int
) -> list[Result]:
    problem = make()
    roster = Roster(case, problem.x.device)
    contenders, figures = _check(roster, problem)
    forwards = {name: partial(moe, *problem[:5]) for name, moe in contenders.items()}
    steps = {name: step_of(moe, problem) for name, moe in contenders.items()}
    for name, step in steps.items():
        with roster.attempt(name):
            figures[name]["peak_mib"] = peak_bytes(step, roster.device) / 2**20
    forward_ms, step_ms = roster.median_ms(forwards, rounds), roster.median_ms(steps, rounds)
    tileweave.check()
    for figure, other in (("vs_bf16", BF16), ("vs_best_peer", PEER)):
        if OURS in step_ms and other in step_ms:
            figures[OURS][figure] = step_ms[other] / step_ms[OURS]
    results = []
    for name, ms in step_ms.items():
        times = {"forward_ms": forward_ms[name], "step_ms": ms}
        times["tflops"] = shape.operations / ms / 1e9
        results.append(Result(case, name, times | figures[name]))
    return results + roster.absentees()


def _check(
    roster: Roster, problem: MoeProblem
) -> tuple[dict[str, Moe], dict[str, dict[str, float]]]:
    """The contenders whose results are right, and the error of each."""
    quantised, exact = problem.step(fp8_reference), expected_results(problem)
    ours = partial(tileweave.mega_moe, fp8="blockwise")
    entries: dict[str, tuple[Callable[[], Moe], Sequence[Tensor], float]] = {
        OURS: (lambda: ours, quantised, FP8_TOLERANCE[roster.device.type]),
        BF16: (lambda: tileweave.mega_moe, exact, TOLERANCE[_DTYPE]),
        PEER: (TransformerEngineFp8, exact, _PEER_TOLERANCE),
    }
    if reason := obstacle(PEER, roster.device):
        roster.absent[PEER] = reason
        del entries[PEER]
    contenders, figures = {}, {}
    for name, (build, expected, limit) in entries.items():
        roster.announce(name)
        with roster.attempt(name):
            contenders[name] = build()
            error = largest_error(step_of(contenders[name], problem)(), expected)
            figures[name] = {"error": error}
            if not error < limit:
                roster.absent[name] = f"wrong: relative error {error:.2g}"
    return {name: moe for name, moe in contenders.items() if name not in roster.absent}, figures
