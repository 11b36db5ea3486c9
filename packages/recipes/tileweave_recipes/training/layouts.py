"""Every way to spread a job over a number of devices, the best first."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter

from tileweave_plan.hardware import Hardware
from tileweave_recipes.config import Config
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.planning.placement import Placement, place
from tileweave_recipes.planning.step_time import StepTime, step_time
from tileweave_recipes.trainers import load_framework
from tileweave_recipes.training.checks import check_fit

SIZES = ("layout.ep", "layout.tp", "layout.pp", "layout.dp")
MICRO_BATCH, RECOMPUTE = "train.micro_batch_size", "train.recompute"
BATCH = "train.global_batch_size"
USABLE_SHARE = 0.9
"""Of a device's memory. The rest is for the allocator's slack, libraries and uneven routing."""


@dataclass(frozen=True)
class Candidate:
    config: Config
    placement: Placement
    num_bytes: int
    fits: bool
    time: StepTime

    @property
    def tokens_per_second(self) -> float:
        train = self.config.train
        return train.global_batch_size * train.seq_length / self.time.seconds

    @property
    def order(self) -> tuple[bool, float]:
        """Those that fit by speed, then the others by size."""
        return not self.fits, -self.tokens_per_second if self.fits else self.num_bytes


def rank_layouts(
    job: Config, num_devices: int, hardware: Hardware, fixed: Collection[str] = ()
) -> list[Candidate]:
    """Each layout, with its best micro-batch and recomputation. `fixed` keys keep `job`'s values.

    The batch changes what is learnt, so it grows only if no layout fits with it as it is.
    """
    search = _Search(job, num_devices, hardware, fixed)
    found = [*search.layouts(grows_batch=False)]
    if BATCH not in fixed and not any(candidate.fits for candidate in found):
        search.refusals.clear()
        found = [*search.layouts(grows_batch=True)]
    if not found:
        settings = " ".join(f"{key}={attrgetter(key)(job)}" for key in SIZES if key in fixed)
        reasons = [reason for reason, _ in search.refusals.most_common(3)]
        raise ValueError(
            f"no layout of {num_devices} device(s) can run: "
            + (". ".join(reasons) or f"with {settings}, ep x tp x pp x dp is never {num_devices}")
        )
    return sorted(found, key=attrgetter("order"))


class _Search:
    def __init__(
        self, job: Config, num_devices: int, hardware: Hardware, fixed: Collection[str]
    ) -> None:
        self.job, self.num_devices, self.hardware, self.fixed = job, num_devices, hardware, fixed
        self.refusals = Counter[str]()

    def layouts(self, grows_batch: bool) -> Iterator[Candidate]:
        job, model, total = self.job, self.job.model, self.num_devices
        for ep, tp, pp in product(
            self._choices("layout.ep", _divisors(math.gcd(total, model.num_experts))),
            self._choices("layout.tp", _divisors(math.gcd(total, model.num_heads))),
            self._choices("layout.pp", [n for n in _divisors(total) if n <= model.num_layers]),
        ):
            dp, spare = divmod(total, ep * tp * pp)
            if spare or dp not in self._choices("layout.dp", [dp]):
                continue
            [least] = self._choices(MICRO_BATCH, [1])
            batch = job.train.global_batch_size
            batch += grows_batch * (-batch % (ep * dp * least))
            config = replace(
                job,
                layout=replace(job.layout, ep=ep, tp=tp, pp=pp, dp=dp),
                train=replace(job.train, micro_batch_size=least, global_batch_size=batch),
            )
            if self._can_run(config):
                yield min(self._variants(config), key=attrgetter("order"))

    def _can_run(self, config: Config) -> bool:
        try:
            check_fit(config)
            load_framework(config.framework.name).check(config)
            crosses, transport = place(config, self.hardware.ranks_per_host)
            if crosses and transport in ("push", "pull"):
                raise ValueError(f"kernels.transport={transport} cannot cross hosts")
        except ValueError as error:
            self.refusals[str(error)] += 1
            return False
        return True

    def _variants(self, config: Config) -> Iterator[Candidate]:
        hardware, share = self.hardware, config.num_micro_batches
        placement = place(config, hardware.ranks_per_host)
        for recompute in self._choices(RECOMPUTE, [False, True]):
            for size in self._choices(MICRO_BATCH, _divisors(share)):
                train = replace(config.train, micro_batch_size=size, recompute=recompute)
                variant = replace(config, train=train)
                num_bytes = estimate(variant, hardware.ranks_per_host).total_bytes
                fits = num_bytes <= USABLE_SHARE * hardware.memory_bytes
                yield Candidate(variant, placement, num_bytes, fits, step_time(variant, hardware))
                if not fits:
                    break

    def _choices[T](self, key: str, free: list[T]) -> list[T]:
        return [attrgetter(key)(self.job)] if key in self.fixed else free


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
