"""`tileweave bench moe`: the expert FFN beside its peers and the matmul floor, in one run."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import torch

import tileweave
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.compilers import peer_compilers
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import FLOOR, OURS
from tileweave_bench.harness.timing import fastest_matmul_dtype
from tileweave_bench.moe import ep, measure, other_experts, problems
from tileweave_bench.moe.peers import PEERS, Moe, build_peer, matmul_floor
from tileweave_bench.moe.problems import CPU_SHAPES, GPU_SHAPES, ROUTINGS, SHAPES, MoeShape
from tileweave_recipes.commands.arguments import count

_PACKAGES = ("liger-kernel", "sonic-moe", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = make_parser("moe", __doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=problems.parse_shape, help=f"{', '.join(SHAPES)}, or T,H,I,E,K")
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    add("--ep", type=count, default=1, help="ranks; above 1 the peers are the stock layers")
    add("--other-experts", action="store_true", help="time those with biases beside SwiGLU")
    add("--scale", type=count, default=10, help="also time this many times the tokens")
    args = parse(parser, argv)
    if args.other_experts and args.ep > 1:
        parser.error("--other-experts runs on one rank; leave out --ep")
    on_cpu = CPU_SHAPES[:1] if args.ep > 1 else CPU_SHAPES[:2] if args.other_experts else CPU_SHAPES
    shapes = args.shapes or (GPU_SHAPES if args.device.type == "cuda" else on_cpu)
    try:
        cases = [
            Case(f"{shape.name} {name}", torch.set_grad_enabled(shape.has_backward)(run))
            for shape in shapes
            for name, run in _cases(shape, args)
        ]
    except ValueError as error:
        parser.error(str(error))
    with peer_compilers(args.device):
        return run_cases("moe", cases, args.device, args.dtype, args.output_dir, _PACKAGES)


def _cases(
    shape: MoeShape, args: argparse.Namespace
) -> Iterator[tuple[str, Callable[[Comparison], None]]]:
    device, dtype, rounds = args.device, args.dtype, args.rounds
    if args.ep > 1:
        ep.check_layout(shape, args.ep, device.type)
        yield f"ep={args.ep}", partial(ep.measure, shape, args.ep, dtype, rounds)
        return
    if args.other_experts:
        for kind in other_experts.KINDS:
            yield kind, partial(other_experts.measure, shape, kind, dtype, rounds)
        return
    builders: dict[str, Callable[[], Moe]] = {OURS: partial(_ours, "auto")}
    if device.type == "cuda":
        builders |= {f"{OURS} {mode}": partial(_ours, mode) for mode in problems.LAUNCHES}
    # A peer is compiled and tuned once a shape, on the first routing.
    builders |= {peer: cache(partial(build_peer, *PEERS[peer], device)) for peer in args.peers}
    for routing in args.routings if shape.has_backward else args.routings[:1]:
        yield routing, partial(_measure, shape, routing, dtype, builders, rounds)
    if args.scale > 1 and shape.has_backward:
        run = partial(measure.measure_scaling, shape, args.scale, dtype, rounds)
        yield f"{args.scale}x tokens", run


def _ours(launch: str) -> Moe:
    return partial(tileweave.mega_moe, launch=launch)


def _measure(
    shape: MoeShape,
    routing: str,
    dtype: torch.dtype,
    builders: Mapping[str, Callable[[], Moe]],
    rounds: int,
    comparison: Comparison,
) -> None:
    problem = problems.make_problem(shape, routing, dtype, comparison.device)
    expected = problems.expected_results(problem)
    passes: dict[str, measure.Passes] = {}
    for name, build in builders.items():
        passes |= measure.check(comparison, name, build, problem, expected, dtype)
    del expected
    floor = matmul_floor(problem, fastest_matmul_dtype(dtype, comparison.device))
    passes[FLOOR], comparison.notes[FLOOR] = floor[:2], floor.note
    measure.time_passes(comparison, shape, passes, rounds)
