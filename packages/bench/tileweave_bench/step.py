"""`tileweave bench step`: whole training steps on Tileweave's layers and the framework's own."""

import argparse
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from hydra.errors import HydraException

from tileweave_bench.cases import Case, run_cases
from tileweave_bench.report import Result
from tileweave_bench.roster import Roster
from tileweave_bench.step_contenders import Contender, contenders, is_standard
from tileweave_bench.targets import step_targets
from tileweave_bench.timing import peak_bytes
from tileweave_recipes.commands.arguments import count
from tileweave_recipes.config import Config
from tileweave_recipes.machine.launch import launch
from tileweave_recipes.trainers import Batch, Trainer, load_framework

_PACKAGES = ("megatron-core", "deepspeed", "transformer-engine")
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
    parser.add_argument(
        "--steps", type=count, help="timed steps in a round (default: 5, or 3 on a CPU)"
    )
    parser.add_argument(
        "--rounds", type=count, default=1, help="how often the contenders take turns (default: 1)"
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/bench"), metavar="FOLDER")
    arguments = parser.parse_intermixed_args(argv)
    try:
        entrants = contenders(arguments.overrides)
    except (ValueError, HydraException) as error:
        parser.error(str(error))
    config = entrants[0].config
    device, dtype = torch.device(config.train.device), getattr(torch, config.train.dtype)
    num_steps = arguments.steps or (3 if device.type == "cpu" else 5)
    cases = []
    for case, group in groupby(entrants, lambda entrant: entrant.case):
        rivals = list(group)
        stock = [rival.name for rival in rivals if rival.config.kernels.stock]
        targets = step_targets(config.framework.name, device, stock)
        compare = partial(_compare, case, rivals, num_steps, arguments.rounds)
        cases.append(Case(case, compare, targets if is_standard(arguments.overrides) else ()))
    folder = arguments.output
    return run_cases("step", cases, device, dtype, folder, _PACKAGES, "tokens_per_second")


def _compare(
    case: str, rivals: Sequence[Contender], num_steps: int, num_rounds: int
) -> list[Result]:
    """Each turn has ranks of its own, so a job may fill the device, or fail, and harm no other."""
    roster = Roster(case, torch.device("cpu"))
    runs: dict[str, list[_Run]] = {rival.name: [] for rival in rivals}
    for _, name, config in [*rivals] * num_rounds:
        if name in roster.absent:
            continue
        with roster.attempt(name):
            preload = load_framework(config.framework.name).preload
            where = (config.layout.num_ranks, config.train.device)
            run, *_ = launch(*where, measure, config, num_steps, preload=preload)
            runs[name].append(run)
            print(f"{case}, {name}: {statistics.median(run.seconds) * 1e3:.0f} ms", file=sys.stderr)
    timed = [rival for rival in rivals if rival.name not in roster.absent]
    return _results(timed, runs) + roster.absentees()


def measure(device: torch.device, config: Config, num_steps: int) -> _Run:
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


def _results(rivals: Sequence[Contender], runs: Mapping[str, Sequence[_Run]]) -> list[Result]:
    """`vs_stock` compares with the fastest stock contender."""
    medians = {
        name: statistics.median(s for run in runs[name] for s in run.seconds)
        for _, name, _ in rivals
    }
    stock = [medians[name] for _, name, config in rivals if config.kernels.stock]
    results = []
    for case, name, config in rivals:
        seconds, first = medians[name], runs[name][0]
        num_tokens = config.train.global_batch_size * config.train.seq_length
        figures = {"step_ms": seconds * 1e3, "tokens_per_second": num_tokens / seconds}
        figures |= {"vs_stock": min(stock) / seconds} if stock else {}
        if "DeepSpeed MoE" in medians:
            figures["vs_deepspeed_moe"] = medians["DeepSpeed MoE"] / seconds
        figures |= {"peak_mib": first.peak_bytes / 2**20, "first_loss": first.first_loss}
        results.append(Result(case, name, figures))
    return results
