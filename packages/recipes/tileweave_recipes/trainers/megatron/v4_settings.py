"""What DeepSeek-V4 asks of a job's settings, and Megatron's names for them."""

from typing import Any

from tileweave_recipes.config import Config, DeepSeekV4Config
from tileweave_recipes.trainers.huggingface.deepseek_v4 import REQUIRED

_SYMBOLS = {0: "W", 4: "C", 128: "H"}  # `HybridModel`'s, for the attention of each ratio.


def check(config: Config, v4: DeepSeekV4Config) -> None:
    """What passes is the same model in Megatron and in transformers."""
    model = config.model
    fixed = REQUIRED | {"shared_expert_size": model.expert_size}
    needs = {
        f"model.{key}={str(value).lower().replace('none', 'null')}": getattr(model, key) == value
        for key, value in fixed.items()
    }
    needs |= {
        "layout.tp=1": config.layout.tp == 1,
        "a model.top_k of 2 or more": model.top_k > 1,
        "a model.swiglu_limit": model.swiglu_limit is not None,
        f"a model.deepseek_v4.rope_dim below model.head_dim={model.head_dim}": (
            v4.rope_dim < model.head_dim
        ),
        f"a model.deepseek_v4.rope_dim of at most its index_dim={v4.index_dim}": (
            v4.rope_dim <= v4.index_dim
        ),
        "a model.deepseek_v4.yarn_factor of 1 or more": v4.yarn_factor >= 1,
        f"model.deepseek_v4.compress_ratios of 0, 4 or 128 for {model.num_layers} layers": (
            len(v4.compress_ratios) >= model.num_layers and {*v4.compress_ratios} <= {*_SYMBOLS}
        ),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        raise ValueError(f"DeepSeek-V4 needs {' and '.join(unmet)}")
    if model.num_heads * model.head_dim % v4.output_groups:
        raise ValueError(
            f"model.deepseek_v4.output_groups={v4.output_groups} does not divide model.num_heads x "
            f"model.head_dim={model.num_heads * model.head_dim}; change one of them"
        )
    if (first := len(config.stages[0])) < min(v4.num_hash_layers, model.num_layers):
        raise ValueError(
            f"the first pipeline stage has {first} layer(s), and must hold all "
            f"model.deepseek_v4.num_hash_layers={v4.num_hash_layers}; set layout.stages, or lower "
            "one of layout.pp and that"
        )


def layer_pattern(config: Config, v4: DeepSeekV4Config) -> str:
    """To `HybridModel`, a layer's attention and its experts are two layers."""
    layers = [f"{_SYMBOLS[ratio]}E" for ratio in v4.compress_ratios]
    stages = ("".join(layers[index] for index in stage) for stage in config.stages)
    return "|".join(stages) + "/WE" * v4.num_prediction_layers


def transformer_settings(config: Config, v4: DeepSeekV4Config) -> dict[str, Any]:
    """The `MLATransformerConfig` fields that differ from another model's."""
    model = config.model
    ratios = [each for ratio in v4.compress_ratios[: model.num_layers] for each in (ratio, 0)]
    return {
        "transformer_impl": "transformer_engine",  # The attention asks for it. The spec decides.
        "is_hybrid_model": True,
        "num_layers": 2 * model.num_layers,
        "recompute_num_layers": 2 if config.train.recompute else None,
        "pipeline_model_parallel_layout": None,
        "experimental_attention_variant": "dsv4_hybrid",
        "num_query_groups": model.num_heads,
        "q_lora_rank": v4.query_rank,
        "v_head_dim": model.head_dim,
        "qk_pos_emb_head_dim": v4.rope_dim,
        "output_projection_groups": v4.output_groups,
        "output_projection_lora_rank": v4.output_rank,
        "rotary_base": model.rope_base,
        "csa_compress_rotary_base": v4.compressed_rope_base,
        "rotary_scaling_factor": v4.yarn_factor,
        "original_max_position_embeddings": v4.yarn_length,
        "csa_window_size": v4.window,
        "csa_compress_ratios": ratios + [0] * v4.num_prediction_layers,
        "dsa_indexer_n_heads": v4.index_heads,
        "dsa_indexer_head_dim": v4.index_dim,
        "dsa_indexer_topk": v4.index_top_k,
        "dsa_indexer_loss_coeff": v4.index_loss_weight,
        "dsa_indexer_use_sparse_loss": True,  # The fused kernels have no other on Hopper.
        "moe_router_score_function": "sqrtsoftplus",
        "moe_router_topk_scaling_factor": v4.router_scale,
        "moe_router_enable_expert_bias": True,
        "moe_router_bias_update_rate": v4.bias_rate,
        "moe_num_hash_layers": min(v4.num_hash_layers, model.num_layers),
        "hash_moe_vocab_size": model.vocab_size,
        "mhc_norm_eps_inside_sqrt": True,
        "mhc_keep_mappings_in_fp32": True,
        "mtp_num_layers": v4.num_prediction_layers or None,
    }
