"""Megatron's `model.pretrained`, with stock transformers as the oracle."""

import shutil

import pytest
import torch
import transformers

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.compose import load_config
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_testing.trained_runs import (
    DEEPSPEED,
    LATENT,
    MEGATRON,
    PP,
    QWEN3,
    SIGMOID,
    TP,
    assert_usable,
    exported,
    train,
    use,
)
from tileweave_testing.transformers_cases import tiny_model, token_batch

pytestmark = pytest.mark.usefixtures("own_cache")

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"mscale": 1.0, "mscale_all_dim": 0.7, "original_max_position_embeddings": 4096}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
GRANITE |= {"attention_multiplier": 0.1, "tie_word_embeddings": True, "num_key_value_heads": 2}
V3 = {"rope_parameters": YARN, "max_position_embeddings": 163840}
PRETRAINED = {
    "deepseek_v3": (V3, "layout.ep=2"),
    "granitemoe": (GRANITE, PP),
    "qwen3_moe": ({"num_key_value_heads": 2, "mlp_only_layers": [0]}, TP),
    "mixtral": ({"num_key_value_heads": 2}, "layout.ep=2 kernels=stock"),
}


@pytest.mark.parametrize(
    "families", [[*PRETRAINED][:1], pytest.param([*PRETRAINED][1:], marks=pytest.mark.full)]
)
def test_megatron_starts_from_a_pretrained_model_and_gives_it_back(tmp_path, families):
    sources, jobs = {}, {}
    for family in families:
        changes, layout = PRETRAINED[family]
        model = sources[family] = tiny_model(family, **changes)
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor.add_(torch.randn_like(tensor) / 10)
        model.save_pretrained(tmp_path / "sources" / family)
        jobs[family] = f"model.pretrained={tmp_path}/sources/{family} {layout} train.lr=0"
        jobs[family] += " model.sigmoid_router.bias_rate=0" * (family == "deepseek_v3")
    train(tmp_path, jobs)
    shutil.rmtree(tmp_path / "sources")
    for family, (_, logits) in zip(jobs, use([tmp_path / name for name in jobs]), strict=True):
        source, model = sources[family], exported(tmp_path / family)
        assert relative_error(logits, source(token_batch(0)).logits) < 1e-4, family
        torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
        assert model.config.to_diff_dict() == source.config.to_diff_dict()


@pytest.mark.full
def test_what_one_framework_exports_the_other_trains_on(tmp_path):
    jobs = {"v3": f"{DEEPSPEED} {LATENT} {SIGMOID}", "glm": f"{DEEPSPEED} {SIGMOID}"}
    train(tmp_path, jobs := jobs | {"shared": DEEPSPEED, "back": f"{MEGATRON} {QWEN3}"})
    tuned = {}
    for name in jobs:
        exported(tmp_path / name)
        words = f"{DEEPSPEED if name == 'back' else MEGATRON} model.pretrained={tmp_path / name}.hf"
        words += " model.sigmoid_router.bias_rate=0" * (name in ("v3", "glm"))
        tuned[f"{name}2"] = f"{words} data.tokenizer={tmp_path / name}.hf train.lr=0"
    train(tmp_path, tuned)
    for name in jobs:
        [first, second] = (read_metrics(tmp_path / n)[-1] for n in (name, f"{name}2"))
        assert second["validation_loss"] == pytest.approx(first["validation_loss"], abs=1e-5), name
    assert_usable(tmp_path, {"back2": "qwen3_moe", "shared2": "qwen2_moe"})


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("gpt_oss", {}, "model_type=gpt_oss"),
        ("mixtral", {"sliding_window": 8, "hidden_act": "gelu"}, "=gelu and sliding_window=8"),
        ("qwen2_moe", {}, "qkv_bias=True"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, r"mlp_only_layers=\[1\]"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config="),
        ("qwen3_moe", {"rope_parameters": YARN}, "rope_parameters="),
        ("deepseek_v3", {"q_lora_rank": None}, "q_lora_rank=None"),
        ("deepseek_v3", {"topk_group": 1}, "groups_per_token"),
    ],
)
def test_megatron_refuses_a_model_that_it_would_change(tmp_path, family, changes, complaint):
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"needs framework=deepspeed, as it has .*{complaint}"):
        load_config([f"model.pretrained={tmp_path}", "dry_run=true"])
