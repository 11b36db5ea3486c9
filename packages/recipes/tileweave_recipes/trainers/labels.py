"""Counts that give every label the same weight, however a step is split into batches."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave_recipes.trainers import NO_LABEL, Batch


def count_labels(batches: Sequence[Batch]) -> Tensor:
    return torch.stack([(batch.labels != NO_LABEL).sum() for batch in batches]).sum().float()


def labels_per_batch(batches: Sequence[Batch]) -> Tensor:
    """The mean over all ranks' batches, which divides each batch's summed loss."""
    dist.all_reduce(total := count_labels(batches))
    return total.clamp(min=1) / (dist.get_world_size() * len(batches))


def mean_loss(sums: Sequence[Tensor], batches: Sequence[Batch]) -> float | None:
    return (torch.stack([*sums]).sum() / count_labels(batches)).item() if sums else None
