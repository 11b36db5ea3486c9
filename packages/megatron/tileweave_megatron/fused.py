"""A layer's dispatch, experts and combine as one `mega_moe` call, over Megatron's groups."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer import TransformerConfig
from torch import Tensor

import tileweave
from tileweave_megatron.activation import activation_of
from tileweave_megatron.options import Options
from tileweave_megatron.precision import Precision
from tileweave_megatron.weights import ExpertWeights


class FusedMoe:
    label = "the experts"
    """By which the ranks tell this layer from others."""

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        options: Options,
        precision: Precision,
    ) -> None:
        self.config, self.options = config, options
        self.ep_group, self.tp_group, self.precision = groups.ep, groups.expt_tp, precision
        # Sequence parallelism gives every rank of a tensor-parallel group as many tokens.
        self._even_tokens = set(dist.get_process_group_ranks(self.tp_group)) <= set(
            dist.get_process_group_ranks(groups.tp)
        )

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, stacks: ExpertWeights) -> Tensor:
        """x is [T, H]; ids and weights are [T, K]."""
        if stacks.reverse:
            count = len(stacks.weights[0])
            ids = (ids + count - 1 - 2 * (ids % count)).clamp(min=-1)
        if self.tp_group.size() == 1:
            return self._run(stacks, x, ids, weights)
        # Each rank of the group holds a slice of I, so it needs all of the group's tokens.
        num_tokens = len(x)
        if padding := self._most_tokens(x) - num_tokens:
            x, weights = (F.pad(rows, (0, 0, 0, padding)) for rows in (x, weights))
            ids = F.pad(ids, (0, 0, 0, padding), value=-1)
        gathered = (
            gather_from_sequence_parallel_region(rows, group=self.tp_group)
            for rows in (x, ids, weights)
        )
        y = self._run(stacks, *gathered)
        y = reduce_scatter_to_sequence_parallel_region(y, group=self.tp_group)
        return y[:num_tokens] if padding else y

    def _most_tokens(self, x: Tensor) -> int:
        if self._even_tokens:
            return len(x)
        most = torch.tensor(len(x), device=x.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.tp_group)
        return int(most)

    def _run(self, stacks: ExpertWeights, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        options: dict[str, Any] = self.options.for_moe() | {"fp8": self.precision.fp8}
        return tileweave.mega_moe(
            x,
            ids,
            weights,
            **stacks.keywords(),
            activation=activation_of(self.config),
            ep_group=self.ep_group if self.ep_group.size() > 1 else None,
            layer=self.label,
            **options,
        )
