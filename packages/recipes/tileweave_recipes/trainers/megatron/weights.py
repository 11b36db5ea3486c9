"""A job's first weights. Each is found by its name in a checkpoint, so no layout changes it."""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.common.language_module.language_module import LanguageModule

from tileweave_recipes.config import Config

if TYPE_CHECKING:
    from tileweave_recipes.trainers.huggingface.weights import Source
    from tileweave_recipes.trainers.megatron.v4_weights import V4Source


def draw_matrices(model: LanguageModule, config: Config) -> None:
    """Vectors start at constants, which their layers have set."""
    for shard in _shards(model):
        if shard.data.ndim != 2:
            continue
        name = (config.train.seed, shard.key, shard.global_offset[:-2])
        generator = torch.Generator(shard.data.device).manual_seed(zlib.crc32(repr(name).encode()))
        draw = partial(torch.randn, generator=generator, device=generator.device)
        if shard.key.endswith("tid2eid"):  # Megatron's own table gives a token adjacent experts.
            scores = draw(len(shard.data), config.model.num_experts)
            _fill(shard, scores.topk(config.model.top_k).indices)
            continue
        whole = draw(shard.global_shape[-2:])
        std = config.model.init_std
        if shard.key.endswith(("linear_proj.weight", "linear_fc2.weight")):
            std /= math.sqrt(2 * config.model.num_layers)
        _fill(shard, whole.mul_(std))


def read_pretrained(config: Config) -> "Source | V4Source":
    from tileweave_recipes.trainers.huggingface.weights import Source
    from tileweave_recipes.trainers.megatron.v4_weights import V4Source

    return V4Source(config) if config.model.deepseek_v4 else Source(config)


def copy_pretrained(model: LanguageModule, config: Config, source: "Source | V4Source") -> None:
    from tileweave_recipes.trainers.megatron.export import contents
    from tileweave_recipes.trainers.megatron.v4_weights import V4Source

    for shard in _shards(model):
        index = shard.global_offset[: -shard.data.ndim]  # Of its layer, and of its expert.
        if isinstance(source, V4Source):
            _fill(shard, source.read(shard.key, index, shard.global_shape[len(index) :]))
            continue
        if isinstance(fused := contents(shard.key, config.model), list):
            fused, index = fused[index[0]], index[1:]
        _fill(shard, source[fused][index])


def _shards(model: LanguageModule) -> Iterator[ShardedTensor]:
    shards = model.sharded_state_dict()
    apply_factories(shards)
    return (shard for shard in nested_values(shards) if isinstance(shard, ShardedTensor))


@torch.no_grad()
def _fill(shard: ShardedTensor, whole: torch.Tensor) -> None:
    places = zip(shard.global_offset[-whole.ndim :], shard.data.shape, strict=True)
    shard.data.copy_(whole[tuple(slice(start, start + size) for start, size in places)])
