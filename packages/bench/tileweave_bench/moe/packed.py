"""`tileweave bench packed`: LoRA on quantised experts, beside BF16 experts and kt-kernel."""

import argparse
from contextlib import ExitStack
from functools import partial
from itertools import cycle, product
from typing import Any

import torch
from torch import Tensor

from tileweave import mega_moe
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.timing import Work
from tileweave_bench.moe import external
from tileweave_bench.moe.fp8 import BF16
from tileweave_bench.moe.measure import Passes, time_passes
from tileweave_bench.moe.packed_problems import PUBLISHED, LoraProblem, make_lora_problem
from tileweave_bench.moe.problems import ROUTINGS, SHAPES, MoeShape, largest_error, parse_shape

_PEER, _DTYPE = "kt-kernel", torch.bfloat16
_SHAPES = {
    "cpu": ("granite-1b", "granite-1b-2048", "decode-1"),
    "cuda": ("qwen3-30b", "dsv3-ep32"),
}
_NUM_LAYERS = 24
"""Granite's. In 4 bits their experts take 640 MB, which no cache holds."""


def main(argv: list[str]) -> int:
    parser = make_parser("packed", __doc__, "--device", "--rounds", "--tile-table")
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, help="as for bench moe")
    add("--formats", nargs="+", choices=PUBLISHED, default=[*PUBLISHED])
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS[:1])
    add("--peers", nargs="*", choices=[_PEER], default=[_PEER], help="with no names, none")
    args = parse(parser, argv)
    shapes = args.shapes or [SHAPES[name] for name in _SHAPES[args.device.type]]
    cases = []
    for shape, routing, format in product(shapes, args.routings, args.formats):
        measure = torch.set_grad_enabled(shape.has_backward)(_measure)
        name = f"{shape.name} {routing}, packed {format}"
        cases.append(Case(name, partial(measure, shape, routing, format, args)))
    versions: dict[str, Any] = {k: v for k, v in external.versions().items() if k == _PEER}
    return run_cases("packed", cases, args.device, _DTYPE, args.output_dir, **versions)


def _measure(
    shape: MoeShape, routing: str, format: str, args: argparse.Namespace, comparison: Comparison
) -> None:
    packed = make_lora_problem(shape, routing, format, _DTYPE, args.device)
    problems = {OURS: packed, BF16: packed.expanded()}
    expected, passes = problems[BF16].expected_results(), dict[str, Passes]()
    for name, problem in problems.items():
        with comparison.attempt(name):
            comparison.check(name, largest_error(problem.step(mega_moe), expected), _DTYPE)
            if shape.has_backward:
                passes[name] = partial(problem.forward, mega_moe), partial(problem.step, mega_moe)
            else:
                passes[name] = _generating(problem), None
    with ExitStack() as processes:
        if format == "mxfp4" and shape.has_backward and args.peers:
            with comparison.attempt(_PEER):
                results, forward, step = processes.enter_context(_kt_kernel(packed))
                comparison.check(_PEER, largest_error(results, expected), _DTYPE)
                passes[_PEER] = forward, step
        del expected
        time_passes(comparison, shape, passes, args.rounds)
    for figures in comparison.figures.values():
        figures.pop("tflops", None)  # It counts the weights' gradients.


def _generating(problem: LoraProblem) -> Work:
    """Calls go through a model's layers in turn, and each token goes to other experts."""
    num_experts, top_k = len(problem.down_weight), problem.topk_ids.shape[1]
    layers = [[stack.clone() for stack in problem[3:5]] for _ in range(_NUM_LAYERS)]
    routes = [(problem.topk_ids + shift) % num_experts for shift in range(0, num_experts, top_k)]
    calls = cycle([(problem.x, ids, problem.topk_weights, *w) for ids in routes for w in layers])
    return lambda: mega_moe(*next(calls))


def _kt_kernel(problem: LoraProblem) -> Any:
    stacks: Any = problem[3:5]
    parts: list[Tensor] = [part for stack in stacks for part in (stack.codes, stack.scales)]
    return external.start(_PEER, [*problem[:3], *parts, *problem[5:]], "kt-kernel-mxfp4")
