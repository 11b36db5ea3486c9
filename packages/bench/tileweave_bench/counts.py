"""`tileweave bench counts`: what can be counted of the Hopper kernels with no GPU."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.distributed._tools.mem_tracker import MemTracker

from tileweave.mhc.compile import precompile_mhc
from tileweave_bench import mhc, moe
from tileweave_bench.arguments import use_tile_table
from tileweave_bench.cases import Case, run_cases
from tileweave_bench.moe_peers import grouped_mm_moe
from tileweave_bench.moe_problems import (
    GPU_SHAPES,
    SHAPE_OF_KIND,
    SHAPES,
    MoeProblem,
    MoeShape,
    make_problem,
    make_routes,
    seeded,
)
from tileweave_bench.report import Result
from tileweave_bench.roster import OURS
from tileweave_bench.targets import (
    LEAN,
    mhc_count_targets,
    moe_count_targets,
    spill_targets,
)
from tileweave_kernels.ep_interface import Place
from tileweave_kernels.moe_interface import Experts, Launch, MoeInputs, WeightGrads
from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.mhc.launch import TritonMhc
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.moe.lean import lean_tiling
from tileweave_kernels.triton.moe.precompile import rehearse
from tileweave_kernels.triton.moe.tiling import Tiling, kind_of, tiling_for
from tileweave_kernels.triton.offline import compile_only, describe
from tileweave_plan import token_bucket
from tileweave_plan.mhc.footprints import stream_traffic
from tileweave_plan.mhc_graph import MhcSpec
from tileweave_plan.moe import MoeSpec

_ARCH, _DTYPE = 90, torch.bfloat16
_CPU, _META = torch.device("cpu"), torch.device("meta")
_KINDS = SHAPE_OF_KIND | {"float32": "qwen3-30b"}
_MODES: dict[str, tuple[Launch, Place | None]] = {
    "staged": ("staged", None),
    "megakernel": ("megakernel", None),
    "push": ("auto", Place(0, 2, 1, "push")),
    "pull": ("auto", Place(0, 2, 1, "pull")),
}
_NOTE = "counted for sm_90, not measured"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("tileweave bench counts", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="*", type=moe.parse_shape, default=GPU_SHAPES, help="as for bench moe")
    add("--mhc", nargs="*", type=mhc.parse_shape, default=mhc.SHAPES["cuda"], metavar="TxH")
    add("--spills", nargs="+", choices=_KINDS, default=[], help="count these in every launch mode")
    add("--tile-table", type=Path)
    add("--output-dir", type=Path, default=Path("outputs/bench"))
    args = parser.parse_args(argv)
    if interpreting():
        parser.error("Triton's interpreter compiles nothing; unset TRITON_INTERPRET")
    use_tile_table(parser, args.tile_table)
    cases = [Case(s.name, partial(_count_moe, s), moe_count_targets(s)) for s in args.shapes]
    for (num_tokens, hidden_size), form in product(args.mhc, mhc.FORMS):
        name = f"mHC {num_tokens}x{hidden_size} {form}"
        spec = MhcSpec(token_bucket(num_tokens), hidden_size, shifted=form == "shifted")
        cases.append(Case(name, partial(_count_mhc, name, spec), mhc_count_targets()))
    cases += [Case(kind, partial(_count_spills, kind), spill_targets()) for kind in args.spills]
    return run_cases("counts", cases, _CPU, _DTYPE, args.output_dir, charted="spilled_bytes")


def _count_moe(shape: MoeShape) -> list[Result]:
    """Runs the launches on meta tensors, with fresh weight gradients and with `main_grads`."""
    spec = MoeSpec(token_bucket(shape.num_tokens), *shape[2:])
    problem = make_problem(shape, "even", _DTYPE, _META)
    theirs = _peak_mib(partial(problem.step, grouped_mm_moe), problem)
    counts = make_routes(shape, "even", seeded(_CPU, 0), _CPU).flatten().bincount().tolist()

    def count(tiling: Tiling) -> dict[str, float]:
        with compile_only(_ARCH) as kernels, torch.no_grad():
            program = TritonMoeProgram(spec, tiling, _META, "auto")
            _step(program, problem, torch.float32)
            ours = _peak_mib(partial(_step, program, problem, _DTYPE), problem)
        return {
            "peak_mib": ours,
            "peak_vs_grouped_mm": ours / theirs,
            "padding": 1 - sum(counts) / sum(map(program.tiling.rows_multiplied, counts)),
            "spilled_bytes": _most_spilled(kernels),
        }

    return [
        Result(shape.name, OURS, count(tiling_for(spec, _ARCH)), _NOTE),
        Result(shape.name, LEAN, count(lean_tiling(kind_of(spec, _ARCH))), _NOTE),
        Result(shape.name, "grouped_mm", {"peak_mib": theirs}, _NOTE),
    ]


def _step(program: TritonMoeProgram, problem: MoeProblem, grad_dtype: torch.dtype) -> Any:
    x, ids, weights, w1, w2, dy = problem
    inputs = MoeInputs(x, weights, program.route(ids), Experts((w1,), w2), None)
    z = x.new_empty((ids.numel(), w1.shape[1]))
    y = program.forward(inputs, z)
    dw1, dw2 = (torch.empty_like(stack, dtype=grad_dtype) for stack in (w1, w2))
    grads = WeightGrads(Experts((dw1,), dw2), grad_dtype != _DTYPE)
    return y, program.backward(inputs, z, dy, grads)


def _peak_mib(step: Callable[[], object], problem: MoeProblem) -> float:
    tracker = MemTracker()
    tracker.track_external(*problem)
    before = tracker.get_tracker_snapshot()[_META]["Total"]
    with tracker:
        step()
    return (tracker.get_tracker_snapshot("peak")[_META]["Total"] - before) / 2**20


def _count_spills(kind: str) -> list[Result]:
    shape, dtype = SHAPES[_KINDS[kind]], "float32" if kind == "float32" else "bfloat16"
    spec = MoeSpec(token_bucket(shape.num_tokens), *shape[2:], dtype)
    spec = replace(spec, fp8="blockwise") if kind == "fp8" else spec
    *_, w1, w2, _ = make_problem(shape, "even", getattr(torch, dtype), _META)
    experts, main_grads = Experts((w1,), w2), Experts((w1.float(),), w2.float())

    def count(tiling: Tiling) -> dict[str, float]:
        spills: dict[str, float] = {}
        for mode, how in _MODES.items():
            with compile_only(_ARCH) as kernels:
                for grads in (WeightGrads(experts, False), WeightGrads(main_grads, True)):
                    rehearse(spec, tiling, experts, grads, *how)
            spills[mode] = _most_spilled(kernels)
        return spills | {"spilled_bytes": max(spills.values())}

    tilings = {OURS: tiling_for(spec, _ARCH), LEAN: lean_tiling(kind)}
    return [Result(kind, name, count(tiling), _NOTE) for name, tiling in tilings.items()]


def _count_mhc(case: str, spec: MhcSpec) -> list[Result]:
    """Traffic is in values for each token and column."""
    with compile_only(_ARCH) as kernels:
        precompile_mhc(spec.num_tokens, spec.hidden_size, dtype=_DTYPE, shifted=spec.shifted)
    plans = [TritonMhc().plan(spec, direction, _META) for direction in ("forward", "backward")]
    figures = {"traffic": sum(map(stream_traffic, plans)), "spilled_bytes": _most_spilled(kernels)}
    return [Result(case, OURS, figures, _NOTE)]


def _most_spilled(kernels: Sequence[Any]) -> int:
    return max(describe(kernel).spilled_bytes for kernel in kernels)
