"""`tileweave bench step`: whole training steps on Tileweave's layers and the framework's own."""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from hydra.errors import HydraException

from tileweave_recipes.bench.report import Result, write_report
from tileweave_recipes.bench.step_contenders import Contender, contenders
from tileweave_recipes.bench.timing import peak_bytes
from tileweave_recipes.config import Config
from tileweave_recipes.machine.launch import RankError, launch
from tileweave_recipes.trainers import Batch, Trainer, load_framework

_WARM_UP_STEPS = 2
_LEARNING_RATE = 1e-5  # Random tokens at a real rate would collapse the routing within a few steps.


class _Run(NamedTuple):
    first_loss: float
    peak_bytes: int
    seconds: list[float]


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tileweave bench step", description=__doc__)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="as for `tileweave train`; `model=` or `recipe=` replaces the benchmark's own model",
    )
    parser.add_argument("--steps", type=int, default=5, help="timed steps in a round (default: 5)")
    parser.add_argument(
        "--rounds", type=int, default=1, help="how often the contenders take turns (default: 1)"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/bench"), metavar="FOLDER")
    arguments = parser.parse_intermixed_args(argv)
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    try:
        entrants = contenders(arguments.overrides)
    except (ValueError, HydraException) as error:
        parser.error(str(error))
    config = entrants[0].config
    try:
        launch(
            config.layout.num_ranks,
            config.train.device,
            _compare,
            entrants,
            arguments.steps,
            arguments.rounds,
            arguments.output,
            preload=load_framework(config.framework.name).preload,
        )
    except RankError as error:
        print(f"{error.details}tileweave bench step: {error}", file=sys.stderr)
        return 1
    return 0


def _compare(
    device: torch.device, entrants: list[Contender], num_steps: int, num_rounds: int, folder: Path
) -> None:
    """One model is alive at a time, so that a job which fills the device can be measured."""
    runs: list[list[_Run]] = [[] for _ in entrants]
    for _ in range(num_rounds):
        for entrant, earlier in zip(entrants, runs, strict=True):
            earlier.append(run := _measure(entrant.config, device, num_steps))
            if dist.get_rank() == 0:
                step_ms = statistics.median(run.seconds) * 1e3
                print(f"{entrant.case}, {entrant.name}: {step_ms:.0f} ms", file=sys.stderr)
    if dist.get_rank() == 0:
        write_report("step", _results(entrants, runs), "tokens_per_second", device, folder)


def _measure(config: Config, device: torch.device, num_steps: int) -> _Run:
    gc.collect()
    with ExitStack() as stack:
        trainers: list[Trainer] = []
        losses: list[float | None] = []

        def warm_up() -> None:
            torch.manual_seed(config.train.seed)
            trainer = load_framework(config.framework.name).build(config, device)
            trainers.append(stack.enter_context(closing(trainer)))
            for step in range(_WARM_UP_STEPS):
                batches = _random_batches(config, step, trainer.data_rank, device)
                losses.append(trainer.train_step(batches, _LEARNING_RATE).loss)

        peak = peak_bytes(warm_up, device)
        steps = range(_WARM_UP_STEPS, _WARM_UP_STEPS + num_steps)
        seconds = [_time_step(trainers[0], config, step, device) for step in steps]
    # Only the last pipeline stage has a loss.
    worst = torch.tensor([losses[0] or 0, peak, *seconds], dtype=torch.float32, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    loss, peak, *seconds = worst.tolist()
    return _Run(loss, int(peak), seconds)


def _time_step(trainer: Trainer, config: Config, step: int, device: torch.device) -> float:
    batches = _random_batches(config, step, trainer.data_rank, device)
    synchronize = torch.get_device_module(device).synchronize
    dist.barrier()
    synchronize()
    began = time.perf_counter()
    trainer.train_step(batches, _LEARNING_RATE)
    synchronize()
    return time.perf_counter() - began


def _random_batches(config: Config, step: int, data_rank: int, device: torch.device) -> list[Batch]:
    generator = torch.Generator().manual_seed(step * config.layout.num_data_ranks + data_rank)
    shape = (config.num_micro_batches, config.train.micro_batch_size, config.train.seq_length + 1)
    rows = torch.randint(config.model.vocab_size, shape, generator=generator).to(device)
    return [Batch(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()) for batch in rows]


def _results(entrants: Sequence[Contender], runs: Sequence[Sequence[_Run]]) -> list[Result]:
    """`vs_stock` compares with the fastest stock contender of the same case."""
    medians = [statistics.median(s for run in rounds for s in run.seconds) for rounds in runs]
    timed = list(zip(entrants, medians, strict=True))
    results = []
    for (entrant, seconds), (first, *_) in zip(timed, runs, strict=True):
        train = entrant.config.train
        stock = min(
            other_seconds
            for other, other_seconds in timed
            if other.case == entrant.case and other.config.kernels.stock
        )
        figures = {
            "step_ms": seconds * 1e3,
            "tokens_per_second": train.global_batch_size * train.seq_length / seconds,
            "vs_stock": stock / seconds,
            "peak_mib": first.peak_bytes / 2**20,
            "first_loss": first.first_loss,
        }
        results.append(Result(entrant.case, entrant.name, figures))
    return results
