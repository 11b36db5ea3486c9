"""Models under FSDP, and under transformers' own expert and tensor parallelism."""

import re

import peft
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tileweave_testing.adapters import watch_calls, watch_log
from tileweave_testing.ranks import run_ranks
from tileweave_testing.transformers_cases import (
    assert_same_results,
    results,
    tiny_model,
    token_batch,
)
from tileweave_transformers import apply

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would take the GPU")


def whole_results(model, tokens=None):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in results(model, tokens).items()
    }


def _sharded(rank, folder):
    def load(**layout):
        config = DistributedConfig(fsdp_size=2, **layout)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()

    for layout in ({}, {"ep_size": 2}):
        expected = whole_results(load(**layout))
        with watch_calls() as calls, watch_log() as log:
            ours = apply(apply(load(**layout)))
            assert_same_results(whole_results(ours), expected)
        assert (calls.count("mega_mhc"), calls.count("mega_moe")) == (4, 2)
        assert log[-1].endswith("decoder layers: 2; left nothing")
    ours.activation_checkpointing_enable()
    ours.zero_grad()
    with watch_calls() as calls:
        assert_same_results(whole_results(ours), expected)
    assert calls.count("mega_mhc") == 8

    def shard_small_parts(model):
        mesh = init_device_mesh("cpu", (2,))
        for layer in model.model.layers:
            for module in (layer.attn_hc, layer.post_attention_layernorm, layer):
                fully_shard(module, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    expected = results(tiny_model("deepseek_v4"))
    for first, second in ((apply, shard_small_parts), (shard_small_parts, apply)):
        with watch_calls() as calls:
            assert_same_results(whole_results(second(first(tiny_model("deepseek_v4")))), expected)
        assert calls.count("mega_mhc") == 4


def test_fsdp_gives_stocks_values(tmp_path):
    tiny_model("deepseek_v4").save_pretrained(tmp_path)
    run_ranks(2, _sharded, tmp_path)


def _lora_under_fsdp(rank):
    def adapted():
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        lora = peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        return peft.get_peft_model(tiny_model("mixtral"), lora)

    model, mesh = apply(adapted()), init_device_mesh("cpu", (2,))
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh)
    with watch_calls(keywords := {}):
        assert_same_results(whole_results(model), results(adapted()))
    assert all(keywords["lora"])


@pytest.mark.full
def test_lora_stays_in_the_kernels_under_fsdp():
    run_ranks(2, _lora_under_fsdp)


def _expert_parallel(rank, folder):
    def load(**layout):
        config = DistributedConfig(**layout)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()

    def gathered(model, length):
        # Ranks of a tensor-parallel group share their tokens, and the others do not.
        tokens = token_batch(rank * ("fsdp_size" in layout), rows=1, length=length)
        found = whole_results(model, tokens).items()
        # One token attends to itself alone, so its queries' and keys' gradients are only rounding.
        return {k: v for k, v in found if length > 1 or not re.search("[qk]_proj", k)}

    for layout, length in (({"fsdp_size": 2}, 5 + rank), ({"tp_size": 2}, 7), ({"tp_size": 2}, 1)):
        expected = gathered(load(ep_size=2, **layout), length)
        model = apply(load(ep_size=2, ep_implementation="tileweave", **layout), timeout=100)
        with watch_calls(keywords := {}):
            assert_same_results(gathered(model, length), expected)
        assert (keywords["ep_group"].size(), keywords["timeout"]) == (2, 100)
        assert_same_results(gathered(apply(load(ep_size=2, **layout)), length), expected)
    assert_same_results(gathered(apply(load(**layout)), 6), gathered(load(**layout), 6))


@pytest.mark.full
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_expert_and_tensor_parallelism_give_stocks_values(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    run_ranks(2, _expert_parallel, tmp_path)
