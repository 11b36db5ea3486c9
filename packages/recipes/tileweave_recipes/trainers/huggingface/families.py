"""Which transformers class computes a `ModelConfig`, and its config, in both directions."""

import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from tileweave_recipes.config import LatentAttentionConfig, ModelConfig, SigmoidRouterConfig
from tileweave_recipes.trainers.huggingface import own_class
from tileweave_recipes.trainers.huggingface.source import read_config

# Each `ModelConfig` field, and the names that model families give it.
_FIELDS = {
    "vocab_size": ("vocab_size",),
    "tie_embeddings": ("tie_word_embeddings",),
    "num_layers": ("num_hidden_layers",),
    "hidden_size": ("hidden_size",),
    "num_heads": ("num_attention_heads",),
    "num_kv_heads": ("num_key_value_heads", "num_attention_heads"),
    "head_dim": ("head_dim",),
    "num_dense_layers": ("first_k_dense_replace",),
    "dense_size": ("intermediate_size",),
    "num_experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k"),
    "expert_size": ("moe_intermediate_size", "intermediate_size"),
    "num_streams": ("hc_mult",),
}
_LATENT_NAMES = {
    "query_rank": "q_lora_rank",
    "key_value_rank": "kv_lora_rank",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
}
# Those with DeepSeek's MoE block, by whether they have latent attention and a sigmoid router.
_LIKE_DEEPSEEK = {(True, True): "deepseek_v3", (True, False): "mistral4", (False, True): "glm4_moe"}
_READABLE = ("deepseek_v3", "glm4_moe", "qwen3_moe", "qwen2_moe", "mixtral", "granitemoe")


def family_of(model: ModelConfig) -> str:
    """The model type that computes the same logits."""
    if _conflicts(model):
        return own_class.MODEL_TYPE
    is_plain = not (model.shared_expert_size or model.num_dense_layers or model.top_k == 1)
    return _like_deepseek(model) or (
        "qwen3_moe" if model.qk_norm else "mixtral" if is_plain else "qwen2_moe"
    )


def _like_deepseek(model: ModelConfig) -> str | None:
    key = (model.latent_attention is not None, model.sigmoid_router is not None)
    return _LIKE_DEEPSEEK.get(key)


def _conflicts(model: ModelConfig) -> list[str]:
    """The settings that keep transformers' own classes from computing the model."""
    latent, shared = model.latent_attention is not None, model.shared_expert_size
    family = _like_deepseek(model)
    conflicts = {
        f"model.mhc={model.mhc} (needs none)": model.mhc != "none",
        f"model.swiglu_limit={model.swiglu_limit} (needs null)": model.swiglu_limit is not None,
        "model.qk_norm=false (latent attention needs true)": latent and not model.qk_norm,
        f"model.norm_eps={model.norm_eps} (latent attention needs 1e-6)": (
            latent and model.norm_eps != 1e-6
        ),
        f"model.shared_expert_size={shared} (needs a multiple of model.expert_size)": (
            family and shared % model.expert_size
        ),
        f"model.shared_expert_size={shared} (with model.qk_norm and softmax, needs 0)": (
            not family and model.qk_norm and shared
        ),
        "model.sigmoid_router.groups_per_token (needs half of model.top_k, or all groups)": (
            model.scores_per_group not in (None, 2)
        ),
        "model.num_experts=1 (needs 2 or more)": family and model.num_experts == 1,
    }
    return [setting for setting, applies in conflicts.items() if applies]


def settings_for(model: ModelConfig, family: str) -> dict[str, Any]:
    """All that the family's config must say for it to compute `model`."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": model.rope_base}
    names = ["vocab_size", "tie_embeddings", "num_layers", "hidden_size", "num_heads"]
    names += ["num_kv_heads", "head_dim", "top_k"]
    settings = {_FIELDS[name][0]: getattr(model, name) for name in names}
    settings.update(rms_norm_eps=model.norm_eps, rope_parameters=rope, hidden_act="silu")
    settings.update(
        attention_bias=False, attention_dropout=0.0, num_local_experts=model.num_experts
    )
    if family == own_class.MODEL_TYPE:
        return settings | _own_settings(model)
    if family in ("mixtral", "granitemoe"):
        settings.update(sliding_window=None, router_jitter_noise=0.0)
        return settings | {"intermediate_size": model.expert_size}

    settings.update(intermediate_size=model.dense_size, moe_intermediate_size=model.expert_size)
    settings.update(norm_topk_prob=model.top_k > 1)
    if family.startswith("qwen"):
        settings.update(num_experts=settings.pop("num_local_experts"), use_sliding_window=False)
        settings.update(mlp_only_layers=[*range(model.num_dense_layers)], decoder_sparse_step=1)
        if family == "qwen2_moe":
            settings.update(
                qkv_bias=False, shared_expert_intermediate_size=model.shared_expert_size
            )
        return settings

    router = model.sigmoid_router or SigmoidRouterConfig()
    groups = (router.num_groups, router.groups_per_token) if model.scores_per_group else (1, 1)
    settings.update(
        n_routed_experts=settings.pop("num_local_experts"),
        n_shared_experts=model.shared_expert_size // model.expert_size,
        first_k_dense_replace=model.num_dense_layers,
        routed_scaling_factor=router.scale,
        n_group=groups[0],
        topk_group=groups[1],
    )
    if (latent := model.latent_attention) is None:
        rope.update(partial_rotary_factor=1.0)
        return settings | {"use_qk_norm": model.qk_norm}
    settings |= {_LATENT_NAMES[key]: size for key, size in asdict(latent).items()}
    settings.update(qk_nope_head_dim=settings.pop("head_dim"), num_key_value_heads=model.num_heads)
    if family == "mistral4":  # It runs only with YaRN, which a factor of 1 turns off.
        share = latent.rope_dim / (latent.rope_dim + model.head_dim)
        rope.update(rope_type="yarn", factor=1.0, llama_4_scaling_beta=0.0)
        rope.update(partial_rotary_factor=math.nextafter(share, 1))  # It rounds the width down.
    return settings | {"rope_interleave": True}


def _own_settings(model: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "use_qk_norm": model.qk_norm,
        "first_k_dense_replace": model.num_dense_layers,
        "dense_intermediate_size": model.dense_size,
        "intermediate_size": model.expert_size,
        "shared_expert_intermediate_size": model.shared_expert_size,
        "swiglu_limit": model.swiglu_limit,
        "hc_form": model.mhc,
    }
    if model.mhc != "none":
        settings.update(hc_mult=model.num_streams, hc_sinkhorn_iters=model.sinkhorn_iters)
    if router := model.sigmoid_router:
        settings.update(scoring_func="sigmoid", routed_scaling_factor=router.scale)
        settings.update(n_group=router.num_groups, topk_group=router.groups_per_token)
    if latent := model.latent_attention:
        settings |= {_LATENT_NAMES[key]: size for key, size in asdict(latent).items()}
        settings.update(head_dim=settings.pop("qk_rope_head_dim"), qk_nope_head_dim=model.head_dim)
        settings.update(num_key_value_heads=model.num_heads)
    return settings


def read_sizes(name: str) -> dict[str, Any]:
    """The `ModelConfig` fields that a config names in one of the usual ways."""
    config = read_config(name).get_text_config()
    source, aliases = config.to_dict(), config.attribute_map
    fields = {}
    for field, names in _FIELDS.items():
        values = [source.get(aliases.get(name, name)) for name in names]
        if found := [value for value in values if isinstance(value, int)]:
            fields[field] = found[0]
    shared = source.get("n_shared_experts") or 0
    return {
        "head_dim": fields.get("hidden_size", 2) // fields.get("num_heads", 1),
        "shared_expert_size": shared * fields.get("expert_size", 0),
        "mhc": "classic" if "num_streams" in fields else "none",
        **fields,
    }


def read_model(name: str, honoured: Collection[str]) -> dict[str, Any]:
    """Every field. Refuses a model that they and its `honoured` settings do not fully describe."""
    source, fields = read_config(name), read_sizes(name)
    if source.get_text_config() is source and not fields.get("num_experts"):
        raise ValueError(f"model.pretrained={name} has no routed experts; name a MoE model")
    refusal = f"model.pretrained={name} needs framework=deepspeed, as it has"
    if (family := source.model_type) not in _READABLE:
        raise ValueError(f"{refusal} model_type={family}, not one of {', '.join(_READABLE)}")
    fields |= {"norm_eps": source.rms_norm_eps, "rope_base": source.rope_parameters["rope_theta"]}
    fields |= dict.fromkeys(("latent_attention", "sigmoid_router", "swiglu_limit"))
    fields["qk_norm"] = family == "qwen3_moe" or getattr(source, "use_qk_norm", False)
    fields.setdefault("num_dense_layers", len(getattr(source, "mlp_only_layers", ())))
    if family == "qwen2_moe":
        fields["shared_expert_size"] = source.shared_expert_intermediate_size
    if family == "deepseek_v3":
        sizes = {key: getattr(source, theirs) or 1 for key, theirs in _LATENT_NAMES.items()}
        fields.update(latent_attention=LatentAttentionConfig(**sizes), qk_norm=True)
        fields.update(head_dim=source.qk_nope_head_dim)
    if family in ("deepseek_v3", "glm4_moe"):
        groups = (source.n_group or 1, source.topk_group or 1)
        fields["sigmoid_router"] = SigmoidRouterConfig(*groups, source.routed_scaling_factor)

    model = ModelConfig(**fields)
    if found := _conflicts(model):
        raise ValueError(f"{refusal} {' and '.join(found)}")
    wanted = settings_for(model, family) | {"quantization_config": None}
    ours = type(source)(**wanted)  # With the defaults that the class fills in.
    keys = sorted(key for key in wanted.keys() - {"head_dim", *honoured} if hasattr(source, key))
    if others := [key for key in keys if getattr(source, key) != getattr(ours, key)]:
        raise ValueError(f"{refusal} {' and '.join(f'{k}={getattr(source, k)}' for k in others)}")
    return fields
