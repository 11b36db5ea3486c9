"""Combines the ranks' losses, for training and for `tileweave evaluate` alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import trange

from tileweave_recipes.config import Config
from tileweave_recipes.data.batches import WholeCorpus
from tileweave_recipes.trainers import Batch, Model
from tileweave_recipes.trainers.labels import count_labels


class Loss(NamedTuple):
    total: float
    num_labels: float

    @property
    def mean(self) -> float:
        return self.total / self.num_labels if self.num_labels else 0.0


def gather(device: torch.device, *values: float) -> list[list[float]]:
    """For each value, every rank's."""
    table = torch.zeros(len(values), dist.get_world_size())
    table[:, dist.get_rank()] = torch.tensor(values)
    dist.all_reduce(table := table.to(device))
    return table.tolist()


def combine(config: Config, loss: float | None, batches: Sequence[Batch]) -> Loss:
    """Of all ranks. The ranks of a tensor-parallel group have the same labels."""
    count = 0 if loss is None else count_labels(batches).item()
    losses, counts = gather(batches[0].labels.device, loss if loss and count else 0, count)
    return Loss(math.sumprod(losses, counts) / config.layout.tp, sum(counts) / config.layout.tp)


def validate(
    config: Config, model: Model, data: WholeCorpus, device: torch.device, shows: bool = False
) -> Loss:
    parts = [Loss(0, 0)]
    for number in trange(data.num_validation_batches, disable=not shows, delay=5, leave=False):
        batches = data.validation(number, model.data_rank, device)
        parts.append(combine(config, model.evaluate(batches), batches))
    return Loss(*map(sum, zip(*parts, strict=True)))
