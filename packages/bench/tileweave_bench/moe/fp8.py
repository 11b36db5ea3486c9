"""`tileweave bench fp8`: FP8 experts beside our BF16 ones and Transformer Engine's FP8."""

from functools import partial
from itertools import product

import torch

import tileweave
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import OURS
from tileweave_bench.moe import problems
from tileweave_bench.moe.measure import check, time_passes
from tileweave_bench.moe.peers import TransformerEngineFp8, build_peer
from tileweave_bench.moe.problems import CPU_SHAPES, ROUTINGS, WIDE_SHAPES, MoeShape
from tileweave_kernels.reference.accuracy import FP8_TOLERANCE
from tileweave_kernels.reference.fp8 import fp8_reference

BF16, PEER = f"{OURS} bf16", "transformer_engine"
_DTYPE = torch.bfloat16
_PEER_TOLERANCE = 0.15
"""It quantises at other places, so only exact maths can judge it. FP8 is 6 to 9% off that."""


def main(argv: list[str]) -> int:
    parser = make_parser("fp8", __doc__, "--device", "--rounds", "--tile-table")
    parser.add_argument("--shapes", nargs="+", type=problems.parse_shape, help="as for bench moe")
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    args = parse(parser, argv)
    shapes = args.shapes or (WIDE_SHAPES if args.device.type == "cuda" else CPU_SHAPES[:1])
    cases = []
    for shape, routing in product(shapes, args.routings):
        measure = torch.set_grad_enabled(shape.has_backward)(_measure)
        name = f"{shape.name} {routing} fp8"
        cases.append(Case(name, partial(measure, shape, routing, args.rounds)))
    return run_cases("fp8", cases, args.device, _DTYPE, args.output_dir, ["transformer-engine"])


def _measure(shape: MoeShape, routing: str, rounds: int, comparison: Comparison) -> None:
    device = comparison.device
    problem = problems.make_problem(shape, routing, _DTYPE, device)
    quantised, exact = problem.step(fp8_reference), problems.expected_results(problem)
    ours = partial(tileweave.mega_moe, fp8="blockwise")
    peer = partial(build_peer, TransformerEngineFp8, PEER, device)
    passes = check(comparison, OURS, lambda: ours, problem, quantised, FP8_TOLERANCE[device.type])
    passes |= check(comparison, BF16, lambda: tileweave.mega_moe, problem, exact, _DTYPE)
    passes |= check(comparison, PEER, peer, problem, exact, _PEER_TOLERANCE)
    del quantised, exact
    time_passes(comparison, shape, passes, rounds)
