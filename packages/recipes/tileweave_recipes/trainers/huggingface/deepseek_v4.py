"""A `ModelConfig` of DeepSeek-V4 as transformers' config, and back."""

import json
import math
import re
from dataclasses import replace
from typing import Any

from tileweave_recipes.config import DeepSeekV4Config, ModelConfig
from tileweave_recipes.trainers.huggingface.source import find_file, read_config

MODEL_TYPE = "deepseek_v4"
REQUIRED = {
    "num_kv_heads": 1,
    "qk_norm": True,
    "norm_eps": 1e-6,
    "mhc": "classic",
    "num_dense_layers": 0,
    "tie_embeddings": False,
    "latent_attention": None,
    "sigmoid_router": None,
}
"""The `ModelConfig` fields that are the same in every DeepSeek-V4."""

_MODEL_NAMES = {
    "vocab_size": "vocab_size",
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_heads": "num_attention_heads",
    "head_dim": "head_dim",
    "num_experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "swiglu_limit": "swiglu_limit",
    "num_streams": "hc_mult",
    "sinkhorn_iters": "hc_sinkhorn_iters",
}
_V4_NAMES = {
    "window": "sliding_window",
    "query_rank": "q_lora_rank",
    "output_groups": "o_groups",
    "output_rank": "o_lora_rank",
    "index_heads": "index_n_heads",
    "index_dim": "index_head_dim",
    "index_top_k": "index_topk",
    "router_scale": "routed_scaling_factor",
}
_LAYER_TYPES = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
# What transformers' class can vary and Megatron's layers cannot.
_FIXED = {
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "hc_eps": 1e-6,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "tie_word_embeddings": False,
    "compress_rates": {kind: ratio for ratio, kind in _LAYER_TYPES.items() if ratio},
}
_YARN = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1, "attention_factor": 1.0}


def to_transformers(model: ModelConfig, v4: DeepSeekV4Config) -> Any:
    from transformers import DeepseekV4Config

    share = v4.rope_dim / model.head_dim
    if int(model.head_dim * share) < v4.rope_dim:  # It rounds the width down.
        share = math.nextafter(share, 1)
    yarn = {"factor": v4.yarn_factor, "original_max_position_embeddings": v4.yarn_length}
    layers = range(model.num_layers)
    return DeepseekV4Config(
        **{theirs: getattr(model, ours) for ours, theirs in _MODEL_NAMES.items()},
        **{theirs: getattr(v4, ours) for ours, theirs in _V4_NAMES.items()},
        **_FIXED,
        layer_types=[_LAYER_TYPES[v4.compress_ratios[index]] for index in layers],
        mlp_layer_types=["hash_moe" if index < v4.num_hash_layers else "moe" for index in layers],
        num_nextn_predict_layers=v4.num_prediction_layers,
        partial_rotary_factor=share,
        rope_theta=model.rope_base,
        compress_rope_theta=v4.compressed_rope_base,
        rope_parameters=_YARN | yarn,
        max_position_embeddings=round(v4.yarn_factor * v4.yarn_length),
        bos_token_id=None,
        eos_token_id=None,
    )


def read_model(name: str, given: DeepSeekV4Config | None) -> dict[str, Any]:
    """Every `ModelConfig` field. `given` has the settings that only training uses."""
    source, v4 = read_config(name), given or DeepSeekV4Config()
    main, compressed = (source.rope_parameters[part] for part in ("main", "compress"))
    ratios = {kind: ratio for ratio, kind in _LAYER_TYPES.items()}
    is_yarn, kinds = compressed["rope_type"] == "yarn", source.mlp_layer_types
    v4 = replace(
        v4,
        **{ours: getattr(source, theirs) for ours, theirs in _V4_NAMES.items()},
        compress_ratios=[ratios[kind] for kind in source.layer_types],
        num_hash_layers=kinds.count("hash_moe"),
        num_prediction_layers=_count_prediction_layers(name, v4.num_prediction_layers),
        rope_dim=_rope_dim(source, main),
        compressed_rope_base=compressed["rope_theta"],
        yarn_factor=compressed["factor"] if is_yarn else 1.0,
        yarn_length=compressed["original_max_position_embeddings"] if is_yarn else v4.yarn_length,
    )

    defaults = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    is_usual = (defaults | compressed).items() >= (defaults | _YARN).items()
    is_same = {key: getattr(source, key) == value for key, value in _FIXED.items()}
    is_same["quantization_config"] = not getattr(source, "quantization_config", None)
    is_same["mlp_layer_types"] = kinds == sorted(kinds)  # The hash layers come first.
    is_same["rope_parameters"] = (
        main["rope_type"] == "default"
        and _rope_dim(source, compressed) == v4.rope_dim
        and (is_usual or compressed["rope_type"] == "default")
    )
    if others := [f"{key}={getattr(source, key)}" for key, same in is_same.items() if not same]:
        raise ValueError(
            f"model.pretrained={name} needs framework=deepspeed, as it has {' and '.join(others)}"
        )
    return {ours: getattr(source, theirs) for ours, theirs in _MODEL_NAMES.items()} | {
        "deepseek_v4": v4,
        "rope_base": main["rope_theta"],
        "shared_expert_size": source.moe_intermediate_size,
        **REQUIRED,
    }


def _rope_dim(source: Any, rope: dict[str, Any]) -> int:
    return int(source.head_dim * rope.get("partial_rotary_factor", 1.0))


def _count_prediction_layers(name: str, without_weights: int) -> int:
    """transformers saves a model without them, and leaves their number in its config."""
    from safetensors import SafetensorError, safe_open

    try:
        if whole := find_file(name, "model.safetensors"):
            with safe_open(whole, "pt") as file:
                keys = file.keys()
        elif index := find_file(name, "model.safetensors.index.json"):
            keys = json.loads(index.read_bytes())["weight_map"]
        else:  # A checkpoint keeps only the config, and has the number among its settings.
            return without_weights
    except (SafetensorError, ValueError, KeyError) as error:
        raise ValueError(f"model.pretrained={name} has damaged weights: {error}") from error
    return sum(bool(re.fullmatch(r"(model\.)?mtp\.\d+\.e_proj\.weight", key)) for key in keys)
