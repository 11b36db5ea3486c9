"""Which transformers weights each tensor of a checkpoint holds, and the export that follows."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tileweave_recipes.config import Config, ModelConfig
from tileweave_recipes.trainers.huggingface.weights import Fused, save
from tileweave_recipes.trainers.megatron.stored import StoredWeights

_ENDS = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_qkv.weight": "self_attn.{q,k,v}_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.weight": "mlp.{gate,up}_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.shared_experts.linear_fc1.weight": "mlp.shared_experts.{gate,up}_proj.weight",
    "mlp.shared_experts.linear_fc2.weight": "mlp.shared_experts.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
    "mlp.experts.experts.linear_fc1.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.experts.linear_fc2.weight": "mlp.experts.down_proj",
}
_MHC = {"mapping_proj.weight": "fn", "shifted_mapping_proj.weight": "fn", "bias": "base"}
_LAYER |= {
    f"{sublayer}_hyper_connection.{name}": f"{connection}_hc.{theirs}"
    for sublayer, connection in {"self_attention": "attn", "mlp": "ffn"}.items()
    for name, theirs in (_MHC | {"alpha": "scale"}).items()
}
_LATENT_LAYER = _LAYER | {
    "input_layernorm.weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_a_layernorm.weight",
    "self_attention.linear_q_up_proj.weight": "self_attn.q_b_proj.weight",
    "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa.weight",
    "self_attention.kv_layernorm.weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.weight": "self_attn.kv_b_proj.weight",
}


def contents(key: str, model: ModelConfig) -> Fused | list[Fused]:
    """A list for a tensor whose first axis is the layers, as it is where all of them are alike."""
    if key in _ENDS:
        return Fused.of(_ENDS[key], None)
    [(layer, name)] = re.findall(r"^decoder\.layers\.(?:(\d+)\.)?(.*)", key)
    pattern = (_LATENT_LAYER if model.latent_attention else _LAYER)[name]
    num_groups = model.num_kv_heads if "{q,k,v}" in pattern else 1
    if layer:
        return Fused.of(pattern, layer, num_groups)
    return [Fused.of(pattern, index, num_groups) for index in range(model.num_layers)]


def export(config: Config, folder: Path, target: Path) -> None:
    save(config, _read(folder, config.model), target, hc_rms_offset=1e-6)
    if config.model.pretrained:
        shutil.copy(Path(config.model.pretrained, "generation_config.json"), target)


def _read(folder: Path, model: ModelConfig) -> Iterator[tuple[Fused, Tensor]]:
    stored = StoredWeights(folder)
    state = stored.read(stored.keys)
    for key in [key.removesuffix("_pre") for key in state if key.endswith(".alpha_pre")]:
        state[key] = torch.cat([state.pop(f"{key}_{part}") for part in ("pre", "post", "res")], -1)
    for key, tensor in state.items():
        fused = contents(key, model)
        yield from zip(fused, tensor, strict=True) if isinstance(fused, list) else [(fused, tensor)]
