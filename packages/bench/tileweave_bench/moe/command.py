"""`tileweave bench moe`: the expert FFN beside its peers and its bounds, in one run."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial

import torch

import tileweave
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.compilers import peer_compilers
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.precision import coarser, peer_dtypes, training_dtype
from tileweave_bench.harness.results import FLOOR, LIMIT, OURS, is_ours
from tileweave_bench.moe import ep, external, measure, other_experts, problems
from tileweave_bench.moe.limit import arithmetic_limit
from tileweave_bench.moe.peers import PEERS, TORCH_PEERS, Moe, build_peer, matmul_floor
from tileweave_bench.moe.problems import CPU_SHAPES, GPU_SHAPES, ROUTINGS, SHAPES, MoeShape
from tileweave_recipes.commands.arguments import count

_PACKAGES = ("liger-kernel", "sonic-moe", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = make_parser("moe", __doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=problems.parse_shape, help=f"{', '.join(SHAPES)}, or T,H,I,E,K")
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--peers", nargs="*", choices=[*PEERS, *external.PEERS], help="default: the device's")
    add("--ep", type=count, default=1, help="ranks; above 1 the peers are the stock layers")
    add("--other-experts", action="store_true", help="time those with biases beside SwiGLU")
    add("--scale", type=count, default=10, help="also time this many times the tokens")
    add("--threads", type=count, help="of each contender on a CPU (default: torch's)")
    args = parse(parser, argv)
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.peers is None:
        args.peers = [*PEERS] if args.device.type == "cuda" else [*TORCH_PEERS, *external.PEERS]
    if args.other_experts and args.ep > 1:
        parser.error("--other-experts runs on one rank; leave out --ep")
    on_cpu = CPU_SHAPES[:1] if args.ep > 1 else CPU_SHAPES[:2] if args.other_experts else CPU_SHAPES
    shapes = args.shapes or (GPU_SHAPES if args.device.type == "cuda" else on_cpu)
    cases = []
    try:
        for shape in shapes:
            # Decoding is bound by memory, so its targets hold in any dtype.
            has_targets = args.dtype == training_dtype(args.device) or not shape.has_backward
            for name, run in _cases(shape, args):
                run = torch.set_grad_enabled(shape.has_backward)(run)
                cases.append(Case(f"{shape.name} {name}", run, None if has_targets else ()))
    except ValueError as error:
        parser.error(str(error))
    device, dtype, folder = args.device, args.dtype, args.output_dir
    with peer_compilers(args.device):
        return run_cases(
            "moe", cases, device, dtype, folder, _PACKAGES, "step_ms", **external.versions()
        )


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
    for peer in filter(PEERS.__contains__, args.peers):
        builders[peer] = cache(partial(build_peer, *PEERS[peer], device))
    threads = " on one thread" if args.threads == 1 else ""
    for routing in args.routings if shape.has_backward else args.routings[:1]:
        yield routing + threads, partial(_measure, shape, routing, builders, args)
    if args.scale > 1 and shape.has_backward:
        run = partial(measure.measure_scaling, shape, args.scale, dtype, rounds)
        yield f"{args.scale}x tokens", run


def _ours(launch: str) -> Moe:
    return partial(tileweave.mega_moe, launch=launch)


def _measure(
    shape: MoeShape,
    routing: str,
    builders: Mapping[str, Callable[[], Moe]],
    args: argparse.Namespace,
    comparison: Comparison,
) -> None:
    problem = problems.make_problem(shape, routing, args.dtype, args.device)
    expected = problems.expected_results(problem)
    passes: dict[str, measure.Passes] = {}
    with ExitStack() as processes:
        for suffix, dtype in peer_dtypes(args.dtype, args.device, not shape.has_backward).items():
            given = problem.to(dtype) if suffix else problem
            limit = coarser(args.dtype, dtype)
            for name, build in builders.items():
                if not (suffix and is_ours(name)):
                    passes |= measure.check(
                        comparison, name + suffix, build, given, expected, limit
                    )
            for peer in filter(args.peers.__contains__, external.PEERS):
                with comparison.attempt(name := peer + suffix):
                    results, forward, step = processes.enter_context(external.start(peer, given))
                    error = problems.largest_error(results, expected)
                    comparison.check(name, error, limit)
                    passes[name] = forward, step
        del expected
        floor = matmul_floor(problem)
        passes[FLOOR], comparison.notes[FLOOR] = floor[:2], floor.note
        if args.device.type == "cpu" and shape.has_backward:
            with comparison.attempt(LIMIT):
                passes[LIMIT] = processes.enter_context(arithmetic_limit(shape, args.dtype))
        measure.time_passes(comparison, shape, passes, args.rounds)
