"""`tileweave bench moe`: the expert FFN beside its peers and the matmul floor, in one run."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

import tileweave
from tileweave_kernels.reference.accuracy import TOLERANCE, relative_error
from tileweave_kernels.reference.moe import moe_reference
from tileweave_recipes.bench.arguments import count
from tileweave_recipes.bench.moe_peers import PEERS, Moe, matmul_floor, obstacle
from tileweave_recipes.bench.moe_problems import (
    CPU_SHAPE,
    GPU_SHAPES,
    ROUTINGS,
    SHAPES,
    MoeProblem,
    MoeShape,
    make_problem,
)
from tileweave_recipes.bench.report import Result, write_report
from tileweave_recipes.bench.timing import median_ms, peak_bytes, saved_bytes

_OURS = "tileweave"
_FLOOR = "floor"
_PEER_SLACK = 3
"""Peers round more often than we do. This many tolerances still tell a wrong result."""


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    shapes = args.shapes or (GPU_SHAPES if device.type == "cuda" else [CPU_SHAPE])
    try:
        tileweave.use_tile_table(args.tile_table)
    except ValueError as error:
        parser.error(str(error))
    results: list[Result] = []
    for shape in shapes:
        print(f"Timing {shape.name}", file=sys.stderr, flush=True)
        if args.ep > 1:
            from tileweave_recipes.bench import ep

            try:
                results += ep.measure(shape, args.ep, device.type, dtype, args.rounds)
            except ValueError as error:
                parser.error(str(error))
        else:
            results += _measure_shape(shape, dtype, device, args)
    write_report("moe", results, "step_ms", device, args.output_dir)
    return int(any(row.contender.startswith(_OURS) and not row.figures for row in results))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tileweave bench moe", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=_shape, help=f"{', '.join(SHAPES)}, or T,H,I,E,K")
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--ep", type=count, default=1, help="ranks; above 1 the peers are the stock layers")
    add("--scale", type=count, default=10, help="also time this many times the tokens")
    add("--rounds", type=count, default=9)
    add("--tile-table", type=Path)
    add("--output-dir", type=Path, default=Path("outputs/bench"))
    return parser


def _shape(text: str) -> MoeShape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 4:
        raise argparse.ArgumentTypeError(f"{text!r} is neither T,H,I,E,K nor one of {[*SHAPES]}")
    return MoeShape(text, *map(count, text.split(",")))


def _measure_shape(
    shape: MoeShape, dtype: torch.dtype, device: torch.device, args: argparse.Namespace
) -> Iterator[Result]:
    contenders: dict[str, Moe] = {_OURS: tileweave.mega_moe}
    if device.type == "cuda":
        for launch in ("megakernel", "staged"):
            contenders[f"{_OURS} {launch}"] = partial(tileweave.mega_moe, launch=launch)
    missing = {peer: reason for peer in args.peers if (reason := obstacle(peer, device))}
    contenders |= {peer: PEERS[peer][0]() for peer in args.peers if peer not in missing}
    for routing in args.routings:
        case, problem = f"{shape.name} {routing}", make_problem(shape, routing, dtype, device)
        faults = _find_faults(contenders, problem)
        sound = {name: moe for name, moe in contenders.items() if name not in faults}
        yield from _time(case, shape, sound, problem, args.rounds)
        yield from (Result(case, name, note=reason) for name, reason in (faults | missing).items())
    if args.scale > 1:
        yield _scaling(shape, args.scale, dtype, device, args.rounds)


def _find_faults(contenders: Mapping[str, Moe], problem: MoeProblem) -> dict[str, str]:
    """Compares y and all four gradients with the reference, in the next wider dtype."""
    dtype = problem.x.dtype
    wide = torch.float64 if dtype == torch.float32 else torch.float32
    widened = (
        t.detach().to(wide).requires_grad_() if t.is_floating_point() else t for t in problem
    )
    expected = MoeProblem(*widened).step(moe_reference)
    faults = {}
    for name, moe in contenders.items():
        try:
            error = max(map(relative_error, problem.step(moe), expected))
        except Exception as failure:
            faults[name] = f"failed: {str(failure).strip().partition('\n')[0][:100]}"
            continue
        if not error < TOLERANCE[dtype] * (1 if name.startswith(_OURS) else _PEER_SLACK):
            faults[name] = f"wrong: relative error {error:.2g}"
    return faults


def _time(
    case: str, shape: MoeShape, contenders: Mapping[str, Moe], problem: MoeProblem, rounds: int
) -> Iterator[Result]:
    device = problem.x.device
    forwards = {name: partial(moe, *problem[:5]) for name, moe in contenders.items()}
    steps = {name: partial(problem.step, moe) for name, moe in contenders.items()}
    floor_forward, floor_step = matmul_floor(problem)
    forward_ms = median_ms({**forwards, _FLOOR: floor_forward}, device, rounds)
    step_ms = median_ms({**steps, _FLOOR: floor_step}, device, rounds)
    best_peer = min((ms for name, ms in step_ms.items() if name in PEERS), default=None)
    for name, ms in step_ms.items():
        figures = {"forward_ms": forward_ms[name], "step_ms": ms}
        figures["tflops"] = shape.operations / ms / 1e9
        if name != _FLOOR:
            figures["of_floor"] = step_ms[_FLOOR] / ms
            figures |= {"vs_best_peer": best_peer / ms} if best_peer else {}
            figures["kept_mib"] = saved_bytes(forwards[name], list(problem[3:5])) / 2**20
            figures["peak_mib"] = peak_bytes(steps[name], device) / 2**20
        yield Result(case, name, figures)


def _scaling(
    shape: MoeShape, scale: int, dtype: torch.dtype, device: torch.device, rounds: int
) -> Result:
    shapes = {"base": shape, "large": shape._replace(num_tokens=scale * shape.num_tokens)}
    steps = {
        name: partial(make_problem(each, "even", dtype, device).step, tileweave.mega_moe)
        for name, each in shapes.items()
    }
    ms = median_ms(steps, device, min(rounds, 5))
    peak = {name: peak_bytes(step, device) for name, step in steps.items()}
    note = f"{ms['large'] / ms['base']:.2f}x the time, {peak['large'] / peak['base']:.2f}x the peak"
    figures = {"step_ms": ms["large"], "peak_mib": peak["large"] / 2**20}
    return Result(f"{shape.name} {scale}x tokens", _OURS, figures, note)
