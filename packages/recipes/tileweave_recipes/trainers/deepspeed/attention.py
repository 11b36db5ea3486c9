"""Causal rotary attention, grouped or latent, with its heads split over a tensor-parallel group.

Activations are [B, S, H], and [B, heads, S, width] once split into heads.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tileweave_recipes.config import ModelConfig
from tileweave_recipes.trainers.attention import causal_attention
from tileweave_recipes.trainers.deepspeed.layers import Linear, enter_shards, leave_shards


def build_attention(model: ModelConfig, tp: int) -> nn.Module:
    return (LatentAttention if model.latent_attention else GroupedAttention)(model, tp)


class GroupedAttention(nn.Module):
    def __init__(self, model: ModelConfig, tp: int) -> None:
        super().__init__()
        self.model, self.tp = model, tp
        hidden, width = model.hidden_size, model.head_dim
        self.query = Linear(hidden, model.num_heads * width, tp)
        self.key_value = Linear(hidden, 2 * model.num_kv_heads * width, tp, parts=2)
        self.output = Linear(model.num_heads * width, hidden, tp, dim=1)
        if model.qk_norm:
            self.query_norm = nn.Parameter(torch.ones(width))
            self.key_norm = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        model, x = self.model, enter_shards(x, self.tp)
        query = _split_heads(self.query(x), model.head_dim)
        key, value = _split_heads(self.key_value(x), model.head_dim).chunk(2, dim=1)
        if model.qk_norm:
            query, key = self._norm(query, self.query_norm), self._norm(key, self.key_norm)
        attended = _attend(
            _rotate(query, model.rope_base), _rotate(key, model.rope_base), value, lengths
        )
        return leave_shards(self.output(attended), self.tp)

    def _norm(self, heads: Tensor, weight: Tensor) -> Tensor:
        weight = enter_shards(weight, self.tp)
        return functional.rms_norm(heads, weight.shape, weight, self.model.norm_eps)


class LatentAttention(nn.Module):
    def __init__(self, model: ModelConfig, tp: int) -> None:
        super().__init__()
        assert model.latent_attention is not None
        self.model, self.latent, self.tp = model, model.latent_attention, tp
        latent, heads = self.latent, model.num_heads
        self.sizes = [latent.query_rank, latent.key_value_rank, latent.rope_dim]
        self.compress = Linear(model.hidden_size, sum(self.sizes))
        self.query_norm, self.key_value_norm = (
            nn.RMSNorm(rank, model.norm_eps) if model.qk_norm else nn.Identity()
            for rank in self.sizes[:2]
        )
        self.query = Linear(latent.query_rank, heads * (model.head_dim + latent.rope_dim), tp)
        self.key_value = Linear(
            latent.key_value_rank, heads * (model.head_dim + latent.value_dim), tp
        )
        self.output = Linear(heads * latent.value_dim, model.hidden_size, tp, dim=1)

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        width, base = self.model.head_dim, self.model.rope_base
        query, key_value, position = self.compress(x).split(self.sizes, dim=-1)
        query = self.query(enter_shards(self.query_norm(query), self.tp))
        key_value = self.key_value(enter_shards(self.key_value_norm(key_value), self.tp))
        position = _rotate(enter_shards(position, self.tp).unsqueeze(1), base)

        query = _split_heads(query, width + self.latent.rope_dim)
        query = torch.cat([query[..., :width], _rotate(query[..., width:], base)], dim=-1)
        key_value = _split_heads(key_value, width + self.latent.value_dim)
        position = position.expand(-1, key_value.shape[1], -1, -1)
        key = torch.cat([key_value[..., :width], position], dim=-1)
        return leave_shards(
            self.output(_attend(query, key, key_value[..., width:], lengths)), self.tp
        )


def _split_heads(x: Tensor, width: int) -> Tensor:
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def _rotate(heads: Tensor, base: float) -> Tensor:
    length, width = heads.shape[-2:]
    frequencies = base ** (torch.arange(0, width, 2, device=heads.device) / -width)
    angles = torch.arange(length, device=heads.device).outer(frequencies)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None) -> Tensor:
    return causal_attention(query, key, value, lengths).transpose(1, 2).flatten(2)
