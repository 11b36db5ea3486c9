"""Every model of the installed transformers that has experts, shrunk, against its eager self.

A model that a new release adds is found here, and must match or be refused.
"""

import copy
import dataclasses
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_testing.transformers_cases import VOCABULARY, results, token_batch, with_hash_routes
from tileweave_transformers import apply, llama4
from tileweave_transformers.experts import is_experts

SOURCES = {
    path.parent.name: path.read_text()
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if b"use_experts_implementation" in path.read_bytes() or path.parent.name == "llama4"
}
USUAL = ("gemma4", "glm5_next", "gpt_oss", "hy_v4", "llama4", "muse_spark")
"""Those with code of their own. The others run in the full tier."""

SIZES = {
    r"vocab_size\w*": VOCABULARY,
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


def tiny(name):
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    kind = next(
        getattr(module, each)
        for suffix in ("ForCausalLM", "TextModel", "Model")
        for each in module.__all__
        if each.endswith(suffix) and "PreTrained" not in each
    )
    settings = {
        field.name: value
        for field in dataclasses.fields(kind.config_class)
        for pattern, value in SIZES.items()
        if re.fullmatch(pattern, field.name)
    }
    config = kind.config_class(**settings | OWN.get(name, {}))
    config._experts_implementation = config._attn_implementation = "eager"
    with torch.device("meta"):
        assert sum(weight.numel() for weight in kind(config).parameters()) < 2e7, "shrink it in OWN"
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for weight in model.parameters():  # Biases and the like start at zero.
        weight.data.add_(0.05 * torch.randn_like(weight))
    return with_hash_routes(model)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in USUAL)) for name in SOURCES]
)
def test_logits_and_every_gradient_match(name, calls, log):
    stock, stock_calls = tiny(name), []
    actual = results(apply(copy.deepcopy(stock)))
    for module in stock.modules():
        if is_experts(module) or llama4.is_experts(module):
            module.register_forward_hook(lambda *_: stock_calls.append(1))
    expected = results(stock)
    assert calls.count("mega_moe") == len(stock_calls) > 0
    assert ("mega_mhc" in calls) == ("HyperConnection(" in SOURCES[name])
    if "GatedResidual(" in SOURCES[name]:
        assert "GatedResidual is no boundary that MegaMhc computes" in log[0]
    else:
        assert [line.partition("; ")[2] for line in log] == ["left nothing"]
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert relative_error(actual[key], value) < 2e-4, key


@pytest.mark.full
@pytest.mark.parametrize("name", ["glm5_next", "hy_v4", "hy_v4_vl", "llama4"])
def test_layers_of_our_own_keep_the_cache_and_checkpointing(name, calls):
    def next_output(model):
        first = model(input_ids=token_batch(0), use_cache=True)
        return model(input_ids=token_batch(1, length=1), cache=first.cache, use_cache=True)[0]

    stock = tiny(name)
    ours = apply(copy.deepcopy(stock))
    with torch.no_grad():
        assert relative_error(next_output(ours), next_output(stock)) < 2e-4
    calls_a_forward = calls.count("mega_moe") // 2
    ours.activation_checkpointing_enable()
    results(ours.train())
    assert calls.count("mega_moe") == 4 * calls_a_forward
