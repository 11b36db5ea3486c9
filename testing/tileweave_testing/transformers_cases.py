"""Tiny random Hugging Face MoE models, and how two of them are compared."""

import torch
import transformers

from tileweave_kernels.reference.accuracy import relative_error

VOCABULARY = 256

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 16},
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "deepseek_v4": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 4,
        "swiglu_limit": 1.0,
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}


def tiny_model(family, dtype=torch.float32, experts="eager", **changes):
    settings = _COMMON | _FAMILIES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation=experts
    )
    return with_hash_routes(model)


def with_hash_routes(model):
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):  # DeepSeek-V4's hash routes all start at expert 0.
            table.copy_(torch.rand(len(table), 4).topk(table.shape[1]).indices)
    return model


def token_batch(seed, rows=2, length=12):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def results(model, tokens=None):
    output = model(input_ids=token_batch(0) if tokens is None else tokens, use_cache=False)
    logits = output.logits if "logits" in output else output.last_hidden_state
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)))
    grads = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    return {"logits": logits, **grads}


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        # Two FP32 runs through a whole model, each of which has its own rounding.
        assert relative_error(actual[name], expected[name]) < 1e-4, name
