"""What any pretrained MoE is like, read from the model on the meta device."""

import json
import os
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import nn

from tileweave_recipes.trainers.huggingface import families, source
from tileweave_transformers import experts, llama4
from tileweave_transformers.packed import formats, loading, nf4

# The text models that keep conversations apart by `position_ids`, as a test shows for each. Others
# carry a state, a convolution or an index from token to token, or have never been checked.
_PACKING_TYPES = """
    afmoe aria_text axk1 beam cohere2_moe deepseek_ocr2_text deepseek_v2 deepseek_v3 dots1 ergo
    ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite gpt_oss granitemoe
    granitemoe_swa granitemoeshared hunyuan_v1_moe hy_v3 kolibri1 laguna longcat_flash mellum
    mimo_v2_flash minicpm5_moe minimax_m2 mistral4 mixtral olmoe phimoe qwen2_moe qwen3_moe
    qwen3_vl_moe_text solar_open step3p5 muse_spark_text
""".split()  # noqa: SIM905


class Sizes(NamedTuple):
    fields: dict[str, Any]  # Of a `ModelConfig`, for estimates and checks.
    num_dense: int  # Parameters.
    num_routed: int
    is_eager: bool  # Its attention.


def has_stacked_experts(module: nn.Module) -> bool:
    return experts.is_experts(module) or llama4.is_experts(module)


def measure(name: str, text_only: bool) -> Sizes:
    return _measure(name, text_only, _local_config(name))


def packed_bytes(name: str, quantize: str | None) -> float | None:
    """Of one value of the routed experts, or None if they are not quantised."""
    return _packed_bytes(name, quantize, _local_config(name))


def _local_config(name: str) -> bytes | None:
    """Answers are kept for each content of it, as a search of layouts asks thousands of times."""
    path = source.find_file(name, "config.json") if os.path.isdir(name) else None
    return path.read_bytes() if path else None


@cache
def _measure(name: str, text_only: bool, _config: bytes | None) -> Sizes:
    model, fields = source.build_on_meta(name, text_only), families.read_sizes(name)
    stacks = [m for m in source.text_modules(model).values() if has_stacked_experts(m)]
    if not (stacks or fields.get("num_experts")):
        raise ValueError(f"model.pretrained={name} has no routed experts; name a MoE model")
    embedding = source.language_model(model).get_input_embeddings().weight
    fields["vocab_size"], fields["hidden_size"] = embedding.shape
    fields["num_layers"] = max(fields.get("num_layers", 0), len(stacks))
    if fields.setdefault("num_heads", 1) % fields.setdefault("num_kv_heads", 1):
        fields["num_kv_heads"] = fields["num_heads"]
    fields["head_dim"] = max(fields["head_dim"] // 2 * 2, 2)
    if stacks:
        fields["num_experts"], *widths = stacks[0].down_proj.shape
        fields["expert_size"] = widths[0 if experts.is_transposed(stacks[0]) else 1]
        fields["num_dense_layers"] = fields["num_layers"] - len(stacks)
    fields["top_k"] = min(fields.get("top_k", 1), fields["num_experts"])
    num_routed = sum(weight.numel() for stack in stacks for weight in stack.parameters())
    return Sizes(fields, model.num_parameters() - num_routed, num_routed, not model._supports_sdpa)


@cache
def _packed_bytes(name: str, quantize: str | None, _config: bytes | None) -> float | None:
    config = source.read_config(name)
    with source.loading(name):
        settings = formats.settings_of(config)
    if (method := settings.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        if quantize:
            raise ValueError(
                f"model.pretrained={name} is already quantised, by {method}; unset model.quantize"
            )
        return loading.value_bytes(settings)
    # A config does not say whether bitsandbytes has reached the experts.
    is_nf4 = quantize or any(".experts." in key and nf4.STATE in key for key in _known_keys(name))
    return loading.value_bytes({}) if is_nf4 else None


def _known_keys(name: str) -> list[str]:
    """The checkpoint's, where no weights need downloading for them. Loading names any damage."""
    with suppress(OSError, ValueError, LookupError, TypeError, SafetensorError):
        if os.path.isfile(whole := os.path.join(name, "model.safetensors")):
            return safe_open(whole, "pt").keys()
        if index := source.find_file(name, "model.safetensors.index.json"):
            return [*json.loads(index.read_bytes())["weight_map"]]
    return []


def can_pack(name: str) -> bool:
    config = source.read_config(name).get_text_config()
    layers = {*(getattr(config, "layer_types", None) or ())}
    return config.model_type in _PACKING_TYPES and layers <= {"full_attention", "sliding_attention"}
