"""Measures tile sizes on this Hopper GPU and writes a tile table.

    python tools/sweep_tiles.py --output kernels/tileweave_kernels/triton/tiles.json

The first round times each op with each candidate tile. The second takes each op's best tile and
times whole passes, in both launch modes and in several task orders. The last times whole steps:
the winner against the megakernel and the lean tiles. Processes compile and plan side by side, and
take turns on the GPU. Each candidate is checked first.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from tile_trials import Times, Trial, join, run_trial

import tileweave
from tileweave_bench.harness.timing import median_ms
from tileweave_bench.moe.problems import SHAPE_OF_KIND, SHAPES, make_problem
from tileweave_kernels.common.moe import LaunchMode
from tileweave_kernels.triton.moe.lean import lean_tiling
from tileweave_kernels.triton.tile_table import (
    COPIES,
    MATMULS,
    OpTile,
    Table,
    Tiling,
    built_in_table,
    use,
    write_table,
)

FORWARD_OPS = MATMULS[:2]
READER = {"x_rows": "up_proj", "dy_rows": "w2_grad", "x_rows_again": "w1_grad"}
Measured = list[tuple[Trial, Times]]

_GPU = torch.device("cuda")


def trial_of(kind: str, tiling: Tiling, launch: LaunchMode) -> Trial:
    return Trial(SHAPE_OF_KIND[kind], tiling, launch, "blockwise" if kind == "fp8" else None)


def candidate_tiles(kind: str) -> Iterator[OpTile]:
    """(columns, depth, stages, warps), each with several ways to write the results."""
    loops = [(256, 64, 3, 8), (256, 64, 4, 8)]
    if kind != "wide":
        loops += [(128, 64, 3, 4), (128, 64, 3, 8)]
    if kind == "small":
        loops = [(128, 64, 3, 4), (128, 64, 4, 4), (128, 32, 3, 4)]
    endings = [(1, 32, False), (1, 64, False), (1, 64, True), (4, 64, False)]
    endings += {"wide": [], "small": [(16, 32, True)]}.get(kind, [(8, 64, False), (1, 32, True)])
    if kind == "fp8":
        loops = [(columns, 128, stages, 8) for columns in (128, 256) for stages in (3, 4)]
        endings = [(1, 16, False), (1, 32, False), (1, 64, False), (1, 64, True), (4, 64, False)]
    return (OpTile(*loop, *ending) for loop, ending in product(loops, endings))


def first_round(kind: str) -> Iterator[Trial]:
    for tile, copies in product(candidate_tiles(kind), [()] if kind == "fp8" else [(), COPIES]):
        tiling = replace(built_in_table()[kind], copies=copies, **dict.fromkeys(MATMULS, tile))
        if kind == "fp8":  # Its tile of the activation is one scale wide.
            tiling = replace(tiling, up_proj=tile._replace(columns=256))
        yield trial_of(kind, tiling, "staged")


def best_tiles(measured: Measured, copies: tuple[str, ...], warps: int) -> dict[str, OpTile]:
    """Each op's fastest tile of `warps` warps, or of any number with 0."""
    sources = {op: name for name, op in READER.items()} | {"act_grad": "dy_rows"}
    tiles = {}
    for op in MATMULS:
        options = [
            (times[op], getattr(trial.tiling, op))
            for trial, times in measured
            if warps in (0, getattr(trial.tiling, op).warps) and op in times
            if op not in sources or (sources[op] in copies) == bool(trial.tiling.copies)
        ]
        tiles |= {op: min(options)[1]} if options else {}
    return tiles


def second_round(kind: str, measured: Measured) -> Iterator[Trial]:
    base = built_in_table()[kind]
    orders = [(1, 64), (8, 32)]
    choices = [(), COPIES[1:], COPIES][: {"wide": 3, "fp8": 1}.get(kind, 2)]
    for copies, warps in product(choices, (0, 4, 8)):
        tiles = best_tiles(measured, copies, warps)
        if len(tiles) == len(MATMULS):
            for group, lag in orders:
                tiling = replace(base, copies=copies, group=group, lag=lag, **tiles)
                yield trial_of(kind, tiling, "megakernel" if warps else "staged")


def choose(measured: Measured) -> Tiling:
    """The passes share a task order and are otherwise independent. Staged runs have no lag."""
    options = []
    for group, lag in {(trial.tiling.group, trial.tiling.lag) for trial, _ in measured}:
        fitting = [
            (trial, times)
            for trial, times in measured
            if trial.tiling.group == group and (trial.tiling.lag == lag or trial.launch == "staged")
            if "forward" in times
        ]
        if not fitting:
            continue
        forward, forward_times = min(fitting, key=lambda pair: pair[1]["forward"])
        backward, backward_times = min(fitting, key=lambda pair: pair[1]["backward"])
        copies = tuple(
            name for name in COPIES if name in (backward, forward)[name == "x_rows"].tiling.copies
        )
        tiling = replace(
            backward.tiling,
            lag=lag,
            copies=copies,
            forward=forward.launch,
            backward=backward.launch,
            **{op: getattr(forward.tiling, op) for op in FORWARD_OPS},
        )
        options.append((forward_times["forward"] + backward_times["backward"], tiling))
    return min(options, key=lambda option: option[0])[1]


def measure(pool: Executor, trials: Iterable[Trial], log: Path) -> Measured:
    trials = list(trials)
    measured = list(zip(trials, pool.map(run_trial, trials), strict=True))
    with log.open("a") as lines:
        for trial, times in measured:
            entry = {**trial._asdict(), "tiling": asdict(trial.tiling), "ms": times}
            print(json.dumps(entry), file=lines)
    return measured


def step_with(table: Table, step: Callable[[], object]) -> None:
    use(table)
    step()


def last_round(kind: str, winner: Tiling, pool: Executor, log: Path) -> Tiling:
    """With the host's time included, which bounds a small step and grows with the launches."""
    options = {"winner": winner}
    options["megakernel"] = replace(winner, forward="megakernel", backward="megakernel")
    ((lean, times),) = measure(pool, [trial_of(kind, lean_tiling(kind), "staged")], log)
    options |= {"lean": lean.tiling} if "forward" in times else {}
    problem = make_problem(SHAPES[SHAPE_OF_KIND[kind]], "even", torch.bfloat16, _GPU)
    step = partial(problem.step, partial(tileweave.mega_moe, fp8=lean.fp8))
    steps = {name: partial(step_with, Table({kind: each}), step) for name, each in options.items()}
    ms = median_ms(steps, _GPU)
    print(kind, "whole steps, ms:", ms)
    # The lean tiles need less memory, so they win a tie.
    return options[min(ms, key=lambda name: ms[name] * (0.99 if name == "lean" else 1))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kinds", nargs="+", choices=SHAPE_OF_KIND, default=list(SHAPE_OF_KIND))
    parser.add_argument("--output", type=Path, default=Path("tiles.json"))
    parser.add_argument("--log", type=Path, default=Path("tile_sweep.jsonl"), help="every timing")
    parser.add_argument("--processes", type=int, default=min(16, len(os.sched_getaffinity(0))))
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        sys.exit("The sweep needs a Hopper GPU.")
    context, table = multiprocessing.get_context("spawn"), dict(built_in_table())
    num_failed = 0
    with ProcessPoolExecutor(args.processes, context, join, (context.Lock(),)) as pool:
        for kind in args.kinds:
            tiles = measure(pool, first_round(kind), args.log)
            passes = measure(pool, second_round(kind, tiles), args.log)
            num_failed += sum("failed" in times for _, times in tiles + passes)
            table[kind] = last_round(kind, choose(passes), pool, args.log)
            write_table(args.output, table, torch.cuda.get_device_name())
            print(kind, table[kind], flush=True)
    if num_failed:
        sys.exit(f"{num_failed} candidates failed; see above.")


if __name__ == "__main__":
    main()
