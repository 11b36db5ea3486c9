"""Every model of the installed transformers that has experts, shrunk."""

import dataclasses
import re
from importlib import import_module
from pathlib import Path

import torch
import transformers

from tileweave_testing.transformers_cases import VOCABULARY, with_hash_routes

SOURCES = {
    path.parent.name: path.read_text()
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if b"use_experts_implementation" in path.read_bytes() or path.parent.name == "llama4"
}

SIZES = {
    r"(unpadded_)?vocab_size\w*": VOCABULARY,
    "hidden_size": 32,
    r"\w*(intermediate_size|ffn_hidden_size)\w*": 24,
    "num_hidden_layers|num_layers": 4,
    "num_attention_heads|num_key_value_heads": 2,
    "num_experts|num_local_experts|n_routed_experts|moe_num_experts": 4,
    "num_experts_per_tok|num_experts_per_token|moe_topk|moe_k|top_k_experts": 2,
    "n_group|topk_group|first_k_dense_replace": 1,
    r"\w*lora_rank": 8,
    r"(pad|bos|eos)_token_id": 0,
    "swiglu_limit": 0.3,
    "initializer_range": 0.1,
    r"linear_num_\w*heads|mamba_n_heads": 2,
    r"linear_\w*head_dim": 8,
}
OWN = {
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * 4},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"index_n_heads": 2, "num_hidden_layers": 2},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], "hidden_size": 256},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"hidden_size": 256},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0.3, 0, 0.2, 0.3]},
    "zaya": {"num_experts_per_tok": 1},
}


TOWER_SIZES = {
    r"depth|\w*num_\w*layers|\w+_layers": 1,
    r"(out_|output_|text_|mm_)?(hidden_size|embed_dim|d_model|output_dim|hidden_dim)": 32,
    r"\w*_proj_dims": 32,
    r"\w*(intermediate_size|ffn_dim|mlp_dim)\w*": 24,
    r"\w*num_(attention_|key_value_)?heads|\w+_attention_heads": 2,
    r"\w*vocab_size": VOCABULARY,
}
OWN_TOWERS = {
    "dots3_note": {
        "vision_config": {"pyramid_num_routed": [2], "adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "qwen3_omni_moe": {
        "talker_config": {"spatial_merge_size": 2},
        "code2wav_config": {"decoder_dim": 32},
    },
    "inkling": {"vision_config": {"num_hidden_layers": 4, "patch_size": 2}},
    "muse_spark": {"audio_config": {"patch_sizes": [2], "hidden_sizes": [32], "depths": [1]}},
}


def shrunk_settings(config_class, sizes=SIZES):
    return {
        field.name: value
        for field in dataclasses.fields(config_class)
        for pattern, value in sizes.items()
        if re.fullmatch(pattern, field.name)
    }


def find_class(name, suffixes):
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    return next(
        getattr(module, each)
        for suffix in suffixes
        for each in module.__all__
        if each.endswith(suffix) and "PreTrained" not in each
    )


def with_random_weights(kind, config, limit=2e7):
    with torch.device("meta"):
        assert kind(config).num_parameters() < limit, "shrink it in OWN"
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for (
        weight
    ) in model.parameters():  # Biases start at zero, and a few weights as they lie in memory.
        weight.data.nan_to_num_(0, 0, 0).clamp_(-9, 9).add_(0.05 * torch.randn_like(weight))
    return with_hash_routes(model)


def tiny_published(name):
    """The class that the model is published as, with its towers."""
    kind = find_class(
        name, ("ForConditionalGeneration", "ForCausalLM", "Diffusion", "Classification")
    )

    def shrink(config_class, is_text):
        parts = {}
        for key, part in config_class.sub_configs.items():
            default = getattr(config_class(), key, None)
            if part is transformers.AutoConfig and default is None:
                continue
            part = type(default) if part is transformers.AutoConfig else part
            parts[key] = shrink(part, key in ("text_config", "thinker_config", "talker_config"))
            parts[key]["model_type"] = part.model_type
        if "Talker" in config_class.__name__ and "text_config" in parts:
            parts["text_config"]["shared_expert_intermediate_size"] = 24
        if not is_text or "text_config" in parts or "thinker_config" in parts:
            return shrunk_settings(config_class, TOWER_SIZES) | parts
        return shrunk_settings(config_class) | OWN.get(name, {}) | parts

    settings = shrink(kind.config_class, True)
    for key, changes in OWN_TOWERS.get(name, {}).items():
        settings[key] = settings[key] | changes if isinstance(changes, dict) else changes
    return with_random_weights(kind, kind.config_class(**settings), 4e7)
