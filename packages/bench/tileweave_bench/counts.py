"""`tileweave bench counts`: what can be counted of the Hopper kernels with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.distributed._tools.mem_tracker import MemTracker

from tileweave.mhc.precompile import precompile_mhc
from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.results import OURS
from tileweave_bench.harness.targets import PEAK, Target
from tileweave_bench.mhc import problems as mhc
from tileweave_bench.moe.peers import grouped_mm_moe
from tileweave_bench.moe.problems import (
    GPU_SHAPES,
    SHAPE_OF_KIND,
    SHAPES,
    MoeProblem,
    MoeShape,
    make_problem,
    make_routes,
    parse_shape,
    seeded,
)
from tileweave_kernels.common.link import Place
from tileweave_kernels.common.moe import GRADS, STACKS, LaunchMode
from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.mhc.launch import TritonMhc
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.moe.lean import lean_tiling
from tileweave_kernels.triton.moe.precompile import rehearse
from tileweave_kernels.triton.offline import compile_only, describe
from tileweave_kernels.triton.tile_table import Tiling, kind_of, tiling_for
from tileweave_plan import token_bucket
from tileweave_plan.mhc.footprints import stream_traffic
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.moe import MoeSpec

_ARCH, _DTYPE = 90, torch.bfloat16
_CPU, _META = torch.device("cpu"), torch.device("meta")
_KINDS = SHAPE_OF_KIND | {"float32": "qwen3-30b"}
_MODES: dict[str, tuple[LaunchMode, Place | None]] = {
    "staged": ("staged", None),
    "megakernel": ("megakernel", None),
    "push": ("auto", Place(0, 2, 1, "push")),
    "pull": ("auto", Place(0, 2, 1, "pull")),
}
LEAN = f"{OURS} lean"
_PADDING = Target("at most {:.0%} padding", most=0.06, figure="padding")
_SPILLS = Target("no spills", most=0, figure="spilled_bytes")


def main(argv: list[str]) -> int:
    parser = make_parser("counts", __doc__, "--tile-table")
    add = parser.add_argument
    add("--shapes", nargs="*", type=parse_shape, default=GPU_SHAPES, help="as for bench moe")
    add("--mhc", nargs="*", type=mhc.parse_shape, default=mhc.SHAPES["cuda"], metavar="TxH")
    add("--spills", nargs="+", choices=_KINDS, default=[], help="count these in every launch mode")
    args = parse(parser, argv)
    if interpreting():
        parser.error("Triton's interpreter compiles nothing; unset TRITON_INTERPRET")
    cases = []
    for shape in args.shapes:
        targets = [PEAK, *[_PADDING] * (shape.name == "qwen3-30b"), _SPILLS] * (shape in GPU_SHAPES)
        cases.append(Case(shape.name, partial(_count_moe, shape), _also_lean(targets)))
    for (num_tokens, hidden_size), form in product(args.mhc, mhc.FORMS):
        name = f"mHC {num_tokens}x{hidden_size} {form}"
        spec = MhcSpec(token_bucket(num_tokens), hidden_size, shifted=form == "shifted")
        cases.append(Case(name, partial(_count_mhc, spec), [_SPILLS]))
    cases += [Case(k, partial(_count_spills, k), _also_lean([_SPILLS])) for k in args.spills]
    return run_cases("counts", cases, _CPU, _DTYPE, args.output_dir, charted="spilled_bytes")


def _also_lean(targets: list[Target]) -> list[Target]:
    return targets + [t._replace(contender=LEAN, wording=f"lean: {t.wording}") for t in targets]


def _count_moe(shape: MoeShape, comparison: Comparison) -> None:
    """Runs the launches on meta tensors, with fresh weight gradients and with `main_grads`."""
    spec = MoeSpec(token_bucket(shape.num_tokens), *shape[2:])
    problem = make_problem(shape, "even", _DTYPE, _META)
    theirs = _peak_mib(partial(problem.step, grouped_mm_moe), problem)
    counts = make_routes(shape, "even", seeded(_CPU, 0), _CPU).flatten().bincount().tolist()

    def count(tiling: Tiling) -> dict[str, float]:
        with compile_only(_ARCH) as kernels, torch.no_grad():
            program = TritonMoeProgram(spec, tiling, "auto")
            _step(program, problem, torch.float32)
            ours = _peak_mib(partial(_step, program, problem, _DTYPE), problem)
        return {
            "peak_mib": ours,
            "padding": 1 - sum(counts) / sum(map(program.tiling.rows_multiplied, counts)),
            "spilled_bytes": _most_spilled(kernels),
        }

    _record(comparison, OURS, count(tiling_for(spec, _ARCH)))
    _record(comparison, LEAN, count(lean_tiling(kind_of(spec, _ARCH))))
    _record(comparison, "grouped_mm", {"peak_mib": theirs})


def _record(comparison: Comparison, name: str, figures: Mapping[str, float]) -> None:
    comparison.figures[name].update(figures)
    comparison.notes[name] = "counted for sm_90, not measured"


def _step(program: TritonMoeProgram, problem: MoeProblem, grad_dtype: torch.dtype) -> Any:
    x, ids, weights, w1, w2, dy = problem
    tensors = {"x": x, "ids": ids, "weights": weights, "w1": w1, "w2": w2, "dy": dy}

    def run(direction: Any, given: dict[str, Any], **fields: Any) -> Any:
        """As under autograd, the weight gradients are allocated after the forward."""
        for name in ("w1", "w2") if direction == "backward" else ():
            given[f"d{name}"] = torch.empty_like(tensors[name], dtype=grad_dtype)
        return program.run(direction, given, **fields)

    return run_step(run, tensors, grad_dtype != _DTYPE)


def _peak_mib(step: Callable[[], object], problem: MoeProblem) -> float:
    tracker = MemTracker()
    tracker.track_external(*problem)
    before = tracker.get_tracker_snapshot()[_META]["Total"]
    with tracker:
        step()
    return (tracker.get_tracker_snapshot("peak")[_META]["Total"] - before) / 2**20


def _count_spills(kind: str, comparison: Comparison) -> None:
    shape, dtype = SHAPES[_KINDS[kind]], "float32" if kind == "float32" else "bfloat16"
    spec = MoeSpec(token_bucket(shape.num_tokens), *shape[2:], dtype)
    spec = replace(spec, fp8="blockwise") if kind == "fp8" else spec
    stacks = {name: t for name, t in random_step(spec, _META).items() if name in STACKS}
    main_grads = {name: grad.float() for name, grad in stacks.items() if name in GRADS}

    def count(tiling: Tiling) -> dict[str, float]:
        spills: dict[str, float] = {}
        for mode, how in _MODES.items():
            with compile_only(_ARCH) as kernels:
                rehearse(spec, tiling, stacks, *how)
                rehearse(spec, tiling, stacks | main_grads, *how, accumulate=True)
            spills[mode] = _most_spilled(kernels)
        return spills | {"spilled_bytes": max(spills.values())}

    _record(comparison, OURS, count(tiling_for(spec, _ARCH)))
    _record(comparison, LEAN, count(lean_tiling(kind)))


def _count_mhc(spec: MhcSpec, comparison: Comparison) -> None:
    """Traffic is in values for each token and column."""
    with compile_only(_ARCH) as kernels:
        precompile_mhc(spec.num_tokens, spec.hidden_size, dtype=_DTYPE, shifted=spec.shifted)
    plans = [TritonMhc().plan(spec, direction, _META) for direction in ("forward", "backward")]
    figures = {"traffic": sum(map(stream_traffic, plans)), "spilled_bytes": _most_spilled(kernels)}
    _record(comparison, OURS, figures)


def _most_spilled(kernels: Sequence[Any]) -> int:
    return max(describe(kernel).spilled_bytes for kernel in kernels)
