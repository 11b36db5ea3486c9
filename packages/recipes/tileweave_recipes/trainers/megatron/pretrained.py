"""What a Hugging Face model's config asks of Megatron beyond a `ModelConfig`."""

from functools import partial
from typing import Any

from tileweave_recipes.config import Config
from tileweave_recipes.trainers.huggingface.source import read_config

_YARN_NAMES = {
    "factor": "rotary_scaling_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "mscale": "mscale",
    "mscale_all_dim": "mscale_all_dim",
}


def extra_settings(config: Config) -> dict[str, dict[str, Any]]:
    """The `TransformerConfig` fields for each setting of the pretrained model that has some."""
    if not config.model.pretrained:
        return {}
    source = read_config(config.model.pretrained)
    extra: dict[str, dict[str, Any]] = {}
    family, rope = source.model_type, getattr(source, "rope_parameters", {})
    if family.startswith("qwen") and not getattr(source, "norm_topk_prob", True):
        extra["norm_topk_prob"] = {"moe_router_pre_softmax": True}
    if family == "granitemoe":
        extra["attention_multiplier"] = {"softmax_scale": source.attention_multiplier}
    if family == "deepseek_v3" and rope["rope_type"] == "yarn":
        sizes = {ours: rope.get(theirs) for theirs, ours in _YARN_NAMES.items()}
        others = rope.keys() - {*_YARN_NAMES, "type", "rope_type", "rope_theta"}
        if all(sizes.values()) and not others:
            extra["rope_parameters"] = {"rope_type": "yarn", **sizes}
    return extra


def add_multipliers(model: Any, config: Config) -> None:
    """Granite scales its embedding, each sublayer's output and its logits."""
    source = read_config(str(config.model.pretrained))
    if source.model_type != "granitemoe":
        return
    parts = [part for layer in model.decoder.layers for part in (layer.self_attention, layer.mlp)]
    factors = dict.fromkeys(parts, source.residual_multiplier)
    if model.pre_process:
        factors[model.embedding] = source.embedding_multiplier
    if model.post_process:
        factors[model.decoder.final_layernorm] = 1 / source.logits_scaling
    for module, factor in factors.items():
        module.register_forward_hook(partial(_multiply, factor))


def _multiply(factor: float, _module: Any, _inputs: Any, output: Any) -> Any:
    return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor
