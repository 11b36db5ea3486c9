"""A `Decoder`'s checkpoint as a transformers model."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tileweave_recipes.config import Config, ModelConfig
from tileweave_recipes.trainers.deepspeed.checkpoint import read_weights
from tileweave_recipes.trainers.huggingface.weights import Fused, save

_NAMES = {
    "embedding.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "head.weight": "lm_head.weight",
    "attention_boundary.weight": "input_layernorm.weight",
    "attention.query.weight": "self_attn.q_proj.weight",
    "attention.key_value.weight": "self_attn.{k,v}_proj.weight",
    "attention.query_norm": "self_attn.q_norm.weight",
    "attention.key_norm": "self_attn.k_norm.weight",
    "attention.output.weight": "self_attn.o_proj.weight",
    "ffn_boundary.weight": "post_attention_layernorm.weight",
    "ffn.dense.gate_up_proj.weight": "mlp.{gate,up}_proj.weight",
    "ffn.dense.down_proj.weight": "mlp.down_proj.weight",
    "ffn.shared.gate_up_proj.weight": "mlp.shared_experts.{gate,up}_proj.weight",
    "ffn.shared.down_proj.weight": "mlp.shared_experts.down_proj.weight",
    "router": "mlp.gate.weight",
    "router_bias": "mlp.gate.e_score_correction_bias",
    "0.gate_up_proj": "mlp.experts.gate_up_proj",
    "0.down_proj": "mlp.experts.down_proj",
    "attention_boundary.norm_weight": "input_layernorm.weight",
    "ffn_boundary.norm_weight": "post_attention_layernorm.weight",
}
_NAMES |= {
    f"{boundary}_boundary.{name}": f"{connection}_hc.{theirs}"
    for boundary, connection in {"attention": "attn", "ffn": "ffn"}.items()
    for name, theirs in {"phi": "fn", "alpha": "scale", "bias": "base"}.items()
}
_LATENT_NAMES = {
    "attention.compress.weight": "self_attn.{q_a_proj,kv_a_proj_with_mqa}.weight",
    "attention.query_norm.weight": "self_attn.q_a_layernorm.weight",
    "attention.key_value_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attention.query.weight": "self_attn.q_b_proj.weight",
    "attention.key_value.weight": "self_attn.kv_b_proj.weight",
}


def export_decoder(config: Config, folder: Path, target: Path) -> None:
    save(config, _named(read_weights(folder, config.model), config.model), target)


def _named(weights: dict[str, Tensor], model: ModelConfig) -> Iterator[tuple[Fused, Tensor]]:
    latent = model.latent_attention
    names = _NAMES | (_LATENT_NAMES if latent else {})
    while weights:
        layer, name = re.findall(r"^(?:layers\.(\d+)\.)?(.*)", key := next(iter(weights)))[0]
        if name[0].isdigit():
            name = f"0.{(matrix := name.partition('.')[2])}"
            keys = (f"layers.{layer}.{expert}.{matrix}" for expert in range(model.num_experts))
            tensor = torch.stack([weights.pop(key) for key in keys])
        else:
            tensor = weights.pop(key)
        if latent and name in ("attention.compress.weight", "attention.query.weight"):
            tensor = _interleave(tensor, model.num_heads if "query" in name else 1, latent.rope_dim)
        yield Fused.of(names[name], layer or None), tensor


def _interleave(weight: Tensor, num_heads: int, rope_dim: int) -> Tensor:
    """The decoder rotates each head's last rows in two halves, and DeepSeek in adjacent pairs."""
    heads = weight.unflatten(0, (num_heads, -1))
    pairs = heads[:, -rope_dim:].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([heads[:, :-rope_dim], pairs], 1).flatten(0, 1)
