"""DeepSeek-V4 sharded by FSDP, before or after `apply`."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tileweave_testing.adapters import watch_calls, watch_log
from tileweave_testing.ranks import run_ranks
from tileweave_testing.transformers_cases import assert_same_results, results, tiny_model
from tileweave_transformers import apply

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would take the GPU")


def whole_results(model):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in results(model).items()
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
