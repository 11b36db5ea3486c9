"""A job's first weights. Each is found by its name in a checkpoint, so no layout changes it."""

import math
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.gpt import GPTModel

from tileweave_recipes.config import Config

if TYPE_CHECKING:
    from tileweave_recipes.trainers.huggingface.weights import Source


def draw_matrices(model: GPTModel, config: Config) -> None:
    """Vectors start at constants, which their layers have set."""
    for shard in _shards(model):
        if shard.data.ndim != 2:
            continue
        name = (config.train.seed, shard.key, shard.global_offset[:-2])
        generator = torch.Generator(shard.data.device).manual_seed(zlib.crc32(repr(name).encode()))
        whole = torch.randn(shard.global_shape[-2:], generator=generator, device=generator.device)
        std = config.model.init_std
        if shard.key.endswith(("linear_proj.weight", "linear_fc2.weight")):
            std /= math.sqrt(2 * config.model.num_layers)
        _fill(shard, whole.mul_(std))


def read_pretrained(config: Config) -> "Source":
    from tileweave_recipes.trainers.huggingface.weights import Source

    return Source(config)


def copy_pretrained(model: GPTModel, config: Config, source: "Source") -> None:
    from tileweave_recipes.trainers.megatron.export import contents

    for shard in _shards(model):
        index = shard.global_offset[: -shard.data.ndim]  # Of its layer, and of its expert.
        if isinstance(fused := contents(shard.key, config.model), list):
            fused, index = fused[index[0]], index[1:]
        _fill(shard, source[fused][index])


def _shards(model: GPTModel) -> Iterator[ShardedTensor]:
    shards = model.sharded_state_dict()
    apply_factories(shards)
    return (shard for shard in nested_values(shards) if isinstance(shard, ShardedTensor))


@torch.no_grad()
def _fill(shard: ShardedTensor, whole: torch.Tensor) -> None:
    places = zip(shard.global_offset[-whole.ndim :], shard.data.shape, strict=True)
    shard.data.copy_(whole[tuple(slice(start, start + size) for start, size in places)])
