"""`tileweave bench moe`: the expert FFN beside its peers and the matmul floor, in one run."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import torch

import tileweave
from tileweave_bench import moe_experts
from tileweave_bench.cases import Case, run_cases
from tileweave_bench.compilers import peer_compilers
from tileweave_bench.moe_check import expected_results, largest_error
from tileweave_bench.moe_peers import (
    PEERS,
    Moe,
    matmul_floor,
    needed_peers,
    obstacle,
    step_of,
)
from tileweave_bench.moe_problems import (
    CPU_SHAPES,
    GPU_SHAPES,
    ROUTINGS,
    SHAPES,
    MoeProblem,
    MoeShape,
    make_problem,
)
from tileweave_bench.report import Result
from tileweave_bench.roster import FLOOR, OURS, Roster
from tileweave_bench.targets import (
    ep_targets,
    moe_targets,
    other_expert_targets,
    scaling_targets,
)
from tileweave_bench.timing import fastest_matmul_dtype, median_ms, peak_bytes, saved_bytes
from tileweave_recipes.commands.arguments import count

LAUNCHES = ("staged", "megakernel")
_PACKAGES = ("liger-kernel", "sonic-moe", "transformer-engine")


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    if args.other_experts and args.ep > 1:
        parser.error("--other-experts runs on one rank; leave out --ep")
    on_cpu = CPU_SHAPES[:1] if args.ep > 1 else CPU_SHAPES[:2] if args.other_experts else CPU_SHAPES
    shapes = args.shapes or (GPU_SHAPES if device.type == "cuda" else on_cpu)
    try:
        tileweave.use_tile_table(args.tile_table)
        make_cases = _parallel_cases if args.ep > 1 else _cases
        make_cases = _other_cases if args.other_experts else make_cases
        cases = [case for shape in shapes for case in make_cases(shape, dtype, device, args)]
    except ValueError as error:
        parser.error(str(error))
    with peer_compilers(device):
        return run_cases("moe", cases, device, dtype, args.output_dir, _PACKAGES)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tileweave bench moe", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shape, help=f"{', '.join(SHAPES)}, or T,H,I,E,K")
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--ep", type=count, default=1, help="ranks; above 1 the peers are the stock layers")
    add("--other-experts", action="store_true", help="time those with biases beside SwiGLU")
    add("--scale", type=count, default=10, help="also time this many times the tokens")
    add("--rounds", type=count, default=9)
    add("--tile-table", type=Path)
    add("--output-dir", type=Path, default=Path("outputs/bench"))
    return parser


def parse_shape(text: str) -> MoeShape:
    if text in SHAPES:
        return SHAPES[text]
    if text.count(",") != 4:
        raise argparse.ArgumentTypeError(f"{text!r} is neither T,H,I,E,K nor one of {[*SHAPES]}")
    return MoeShape(text, *map(count, text.split(",")))


def _parallel_cases(
    shape: MoeShape, dtype: torch.dtype, device: torch.device, args: argparse.Namespace
) -> Iterator[Case]:
    from tileweave_bench import ep

    ep.check_layout(shape, args.ep, device.type)
    name = f"{shape.name} ep={args.ep}"
    measure = partial(ep.measure, name, shape, args.ep, device.type, dtype, args.rounds)
    yield Case(name, measure, ep_targets(shape, args.ep, dtype, device))


def _other_cases(
    shape: MoeShape, dtype: torch.dtype, device: torch.device, args: argparse.Namespace
) -> Iterator[Case]:
    for kind in moe_experts.KINDS:
        name = f"{shape.name} {kind}"
        measure = partial(moe_experts.measure, name, shape, kind, dtype, device, args.rounds)
        targets = other_expert_targets(shape, device)
        yield Case(name, torch.set_grad_enabled(shape.has_backward)(measure), targets)


def _cases(
    shape: MoeShape, dtype: torch.dtype, device: torch.device, args: argparse.Namespace
) -> Iterator[Case]:
    builders: dict[str, Callable[[], Moe]] = {OURS: partial(_ours, "auto")}
    if device.type == "cuda":
        builders |= {f"{OURS} {mode}": partial(_ours, mode) for mode in LAUNCHES}
    # A peer is compiled and tuned once a shape, on the first routing.
    builders |= {peer: cache(PEERS[peer][0]) for peer in args.peers}
    targets = moe_targets(shape, dtype, device, needed_peers(device))
    for routing in args.routings if shape.has_backward else args.routings[:1]:
        name = f"{shape.name} {routing}"
        make = partial(make_problem, shape, routing, dtype, device)
        measure = partial(_measure, name, shape, make, builders, args.rounds)
        yield Case(name, torch.set_grad_enabled(shape.has_backward)(measure), targets)
    if args.scale > 1 and shape.has_backward:
        name = f"{shape.name} {args.scale}x tokens"
        measure = partial(_scaling, name, shape, args.scale, dtype, device, args.rounds)
        yield Case(name, measure, scaling_targets(shape, args.scale, device))


def _ours(launch: str) -> Moe:
    return partial(tileweave.mega_moe, launch=launch)


def _measure(
    case: str,
    shape: MoeShape,
    make: Callable[[], MoeProblem],
    builders: Mapping[str, Callable[[], Moe]],
    rounds: int,
) -> list[Result]:
    problem = make()
    roster = Roster(case, problem.x.device)
    contenders, figures = _check(roster, builders, problem)
    forwards = {name: partial(moe, *problem[:5]) for name, moe in contenders.items()}
    steps = {name: step_of(moe, problem) for name, moe in contenders.items()}
    for name in contenders:
        with roster.attempt(name):
            figures[name]["kept_mib"] = saved_bytes(forwards[name], list(problem[3:5])) / 2**20
            figures[name]["peak_mib"] = peak_bytes(steps[name], roster.device) / 2**20
    floor = matmul_floor(problem, fastest_matmul_dtype(problem.x.dtype, roster.device))
    step_ms = forward_ms = roster.median_ms({**forwards, FLOOR: floor.forward}, rounds)
    if shape.has_backward:
        step_ms = roster.median_ms({**steps, FLOOR: floor.step}, rounds)
    tileweave.check()

    best_peer = min((ms for name, ms in step_ms.items() if name in PEERS), default=None)
    staged, megakernel = (step_ms.get(f"{OURS} {mode}") for mode in LAUNCHES)
    if OURS in step_ms and staged and megakernel:
        figures[OURS]["megakernel_vs_staged"] = staged / megakernel
    if OURS in step_ms and "grouped_mm" in step_ms:
        peaks = [figures[name]["peak_mib"] for name in (OURS, "grouped_mm")]
        figures[OURS]["peak_vs_grouped_mm"] = peaks[0] / peaks[1]
    results = []
    for name, ms in step_ms.items():
        times = {"forward_ms": forward_ms[name], "step_ms": ms}
        times["tflops"] = shape.operations / ms / 1e9
        if name != FLOOR:
            times |= {"of_floor": step_ms[FLOOR] / ms} if FLOOR in step_ms else {}
            times |= {"vs_best_peer": best_peer / ms} if best_peer else {}
        note = floor.note if name == FLOOR else ""
        results.append(Result(case, name, times | figures.get(name, {}), note))
    return results + roster.absentees()


def _check(
    roster: Roster, builders: Mapping[str, Callable[[], Moe]], problem: MoeProblem
) -> tuple[dict[str, Moe], dict[str, dict[str, float]]]:
    """The contenders whose results are right, and the error of each."""
    expected = expected_results(problem)
    contenders, figures = {}, {}
    for name, build in builders.items():
        if name in PEERS and (reason := obstacle(name, roster.device)):
            roster.absent[name] = reason
            continue
        roster.announce(name)
        with roster.attempt(name):
            contenders[name] = build()
            error = largest_error(step_of(contenders[name], problem)(), expected)
            tileweave.check()
            roster.judge_error(name, error, problem.x.dtype)
            figures[name] = {"error": error}
    return {name: moe for name, moe in contenders.items() if name not in roster.absent}, figures


def _scaling(
    case: str, shape: MoeShape, scale: int, dtype: torch.dtype, device: torch.device, rounds: int
) -> list[Result]:
    roster = Roster(case, device)
    with roster.attempt(OURS):
        larger = shape._replace(num_tokens=scale * shape.num_tokens)
        large = make_problem(larger, "even", dtype, device)
        # Our step comes first, so that its peak and the reference's results are not held at once.
        error = largest_error(large.step(tileweave.mega_moe), expected_results(large, scale))
        roster.judge_error(OURS, error, dtype)
        if roster.absent:
            return roster.absentees()
        torch.cuda.empty_cache()
        problems = {"large": large, "base": make_problem(shape, "even", dtype, device)}
        steps = {name: partial(each.step, tileweave.mega_moe) for name, each in problems.items()}
        ms = median_ms(steps, device, min(rounds, 5))
        peak = {name: peak_bytes(step, device) for name, step in steps.items()}
        tileweave.check()
    if roster.absent:
        return roster.absentees()
    time_ratio, peak_ratio = ms["large"] / ms["base"], peak["large"] / peak["base"]
    figures = {"step_ms": ms["large"], "error": error, "peak_mib": peak["large"] / 2**20}
    figures |= {"time_ratio": time_ratio, "peak_ratio": peak_ratio}
    return [Result(case, OURS, figures, f"{time_ratio:.2f}x the time, {peak_ratio:.2f}x the peak")]
