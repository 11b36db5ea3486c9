"""`tileweave bench step`: whole training steps on Tileweave's layers and the framework's own."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from hydra.errors import HydraException

from tileweave_bench.harness.cases import Case, run_cases
from tileweave_bench.harness.comparison import Comparison
from tileweave_bench.harness.options import make_parser, parse
from tileweave_bench.harness.timing import peak_bytes
from tileweave_bench.step_jobs import Contender, contenders, is_standard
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
    parser = make_parser("step", __doc__, "--rounds")
    parser.set_defaults(rounds=1)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="as for `tileweave train`; `model=` or `recipe=` replaces the benchmark's own model",
    )
    parser.add_argument(
        "--steps", type=count, help="timed steps in a round (default: 5, or 3 on a CPU)"
    )
    args = parse(parser, argv)
    try:
        jobs = contenders(args.overrides)
    except (ValueError, HydraException) as error:
        parser.error(str(error))
    train = jobs[0].config.train
    device, dtype = torch.device(train.device), getattr(torch, train.dtype)
    num_steps = args.steps or (3 if device.type == "cpu" else 5)
    targets = None if is_standard(args.overrides) else ()
    cases = [
        Case(case, partial(_compare, [*group], num_steps, args.rounds), targets)
        for case, group in groupby(jobs, lambda job: job.case)
    ]
    return run_cases("step", cases, device, dtype, args.output_dir, _PACKAGES, "tokens_per_second")


def _compare(
    jobs: Sequence[Contender], num_steps: int, num_rounds: int, comparison: Comparison
) -> None:
    """Each turn has ranks of its own, so a job may fill the device, or fail, and harm no other."""
    comparison.device = torch.device("cpu")  # This process leaves the GPU's memory to the ranks.
    samples: dict[str, list[float]] = {job.name: [] for job in jobs}
    for _, name, config in [*jobs] * num_rounds:
        if name in comparison.dropped:
            continue
        with comparison.attempt(name):
            preload = load_framework(config.framework.name).preload
            where = (config.layout.num_ranks, config.train.device)
            run, *_ = launch(*where, measure, config, num_steps, preload=preload)
            samples[name] += run.seconds
            seconds = statistics.median(samples[name])
            num_tokens = config.train.global_batch_size * config.train.seq_length
            comparison.figures[name] = {
                "step_ms": seconds * 1e3,
                "tokens_per_second": num_tokens / seconds,
                "peak_mib": run.peak_bytes / 2**20,
                "first_loss": run.first_loss,
            }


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
        # Megatron's CPU mode turns off its compiled functions, which a patient user would keep.
        torch.compiler.set_stance("default")
        steps = range(_WARM_UP_STEPS, 2 * _WARM_UP_STEPS + num_steps if num_steps else 0)
        seconds = [_time_step(trainers[0], config, step, device) for step in steps][_WARM_UP_STEPS:]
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
