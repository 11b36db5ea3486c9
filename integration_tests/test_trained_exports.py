"""A run gives its logged loss under any layout, and its export gives the same logits."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes import cli
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_testing.trained_runs import (
    CLAMP,
    CLASSIC,
    DEEPSPEED,
    LATENT,
    MEGATRON,
    ODD_GROUPS,
    OWN,
    PP,
    QWEN3,
    SHIFTED,
    SIGMOID,
    TP,
    ZERO_3,
    assert_usable,
    exported,
    train,
    use,
)
from tileweave_testing.transformers_cases import token_batch

pytestmark = pytest.mark.usefixtures("own_cache")

# Each job, on two ranks, and what it is exported as.
JOBS = {
    "megatron, V3": (f"{MEGATRON} {LATENT} {SIGMOID} {PP}", "deepseek_v3"),
    "megatron, tp": (f"{MEGATRON} {TP}", "qwen2_moe"),
    "deepspeed, V3": (f"{DEEPSPEED} {LATENT} {SIGMOID} {TP}", "deepseek_v3"),
    "deepspeed, ZeRO 3": (f"{ZERO_3} {QWEN3}", "qwen3_moe"),
    "megatron, shifted": (f"{MEGATRON} {SHIFTED} {CLAMP} {PP} model.norm_eps=0.1", OWN),
    "deepspeed, classic": (f"{DEEPSPEED} {CLASSIC} {LATENT} model.qk_norm=false {TP}", OWN),
}
MORE_JOBS = {
    "megatron, mHC": (f"{MEGATRON} {CLASSIC} kernels=stock model.num_streams=3", OWN),
    "megatron, mHC in V3": (f"{MEGATRON} {CLASSIC} {LATENT} {SIGMOID} {TP}", OWN),
    "megatron, mHC in BF16": (f"{MEGATRON} {SHIFTED} {QWEN3} train.dtype=bfloat16", OWN),
    "megatron, groups": (f"{MEGATRON} {ODD_GROUPS} {LATENT} model.norm_eps=0.1", OWN),
    "megatron, shared": (f"{MEGATRON} model.qk_norm=true model.top_k=1", OWN),
    "megatron, tied": (f"{MEGATRON} {QWEN3} model.num_dense_layers=1 {PP}", "qwen3_moe"),
    "megatron, plain": (f"{MEGATRON} model.shared_expert_size=0", "mixtral"),
    "megatron, top 1": (f"{MEGATRON} model.shared_expert_size=0 model.top_k=1", "qwen2_moe"),
    "megatron, sigmoid": (f"{MEGATRON} {SIGMOID} model.qk_norm=true {TP}", "glm4_moe"),
    "megatron, latent": (f"{MEGATRON} {LATENT} model.qk_norm=false {TP}", "mistral4"),
    "megatron, BF16": (f"{MEGATRON} {LATENT} {SIGMOID} train.dtype=bfloat16", "deepseek_v3"),
    "deepspeed, mHC": (f"{DEEPSPEED} {SHIFTED} {CLAMP} {TP} model.norm_eps=0.1", OWN),
    "deepspeed, mHC in ZeRO 3": (f"{ZERO_3} {CLASSIC} layout.ep=1 layout.dp=2", OWN),
    "deepspeed, mHC in BF16": (f"{ZERO_3} {CLASSIC} train.dtype=bfloat16", OWN),
    "deepspeed, groups": (f"{DEEPSPEED} {ODD_GROUPS} model.shared_expert_size=6", OWN),
    "deepspeed, one expert": (
        f"{DEEPSPEED} router=sigmoid model.top_k=1 model.num_experts=1 {TP}",
        OWN,
    ),
    "deepspeed, tp": (f"{DEEPSPEED} model.num_dense_layers=1 {TP} kernels=stock", "qwen2_moe"),
    "deepspeed, odd": (f"{DEEPSPEED} model.hidden_size=22 model.expert_size=7", "qwen2_moe"),
    "deepspeed, dense": (f"{DEEPSPEED} model.num_dense_layers=2", "qwen2_moe"),
    "deepspeed, AutoEP": (f"{DEEPSPEED} framework.autoep=true {LATENT}", "mistral4"),
    "deepspeed, sigmoid": (f"{ZERO_3} {SIGMOID} model.shared_expert_size=0", "glm4_moe"),
    "deepspeed, top 1": (f"{DEEPSPEED} router=sigmoid model.top_k=1", "glm4_moe"),
    "deepspeed, FP16": (f"{ZERO_3} train.dtype=float16 train.steps=8", "qwen2_moe"),
    "deepspeed, BF16": (f"{DEEPSPEED} {SIGMOID} train.dtype=bfloat16", "glm4_moe"),
}


@pytest.mark.parametrize(
    "jobs", [JOBS, pytest.param(MORE_JOBS, marks=pytest.mark.full)], ids=["main", "more"]
)
def test_one_rank_gives_the_logged_loss_and_transformers_the_same_logits(tmp_path, jobs):
    train(tmp_path, {name: words for name, (words, _) in jobs.items()})
    assert_usable(tmp_path, {name: family for name, (_, family) in jobs.items()})


@pytest.mark.full
def test_runs_of_four_ranks_are_usable_on_one_and_on_two(tmp_path):
    jobs = {"a": f"{MEGATRON} layout=ep2-tp2", "b": f"{DEEPSPEED} layout=ep2-tp2"}
    train(tmp_path, jobs := jobs | {"c": f"{ZERO_3} layout.ep=2 layout.dp=2"})
    assert_usable(tmp_path, dict.fromkeys(jobs, "qwen2_moe"))
    alone = dict(zip(jobs, use([tmp_path / name for name in jobs]), strict=True))
    for words, names in {"layout=ep2": "abc", "layout.tp=2": "ab", "layout.pp=2": "a"}.items():
        for name, (loss, logits) in zip(
            names, use([tmp_path / n for n in names], words), strict=True
        ):
            assert loss == pytest.approx(alone[name][0], abs=1e-5), (name, words)
            assert relative_error(logits, alone[name][1]) < 1e-5, (name, words)


@pytest.mark.full
@pytest.mark.parametrize("framework", [MEGATRON, DEEPSPEED])
def test_a_step_lowers_the_bias_of_each_busy_expert(tmp_path, framework):
    train(tmp_path, {"run": f"{framework} {SIGMOID} model.num_layers=1 train.steps=1"})
    [load] = torch.tensor(read_metrics(tmp_path / "run")[0]["expert_load_by_layer"])
    bias = exported(tmp_path / "run").model.layers[0].mlp.gate.e_score_correction_bias
    assert bias.any()
    torch.testing.assert_close(bias, 0.05 * (1 / 8 - load).sign())


def test_released_runs_are_usable(released):
    for name, (_, logits) in zip("md", use([released / "m", released / "d"]), strict=True):
        model = exported(released / name)
        assert relative_error(model(token_batch(0)).logits, logits) < 1e-4
        text = torch.tensor([list(b"the value of the object ")])
        assert model(text, labels=text).loss < 3.5  # Untrained, it is 5.5.


WITHOUT_TILEWEAVE = """
import sys, torch
sys.modules.update(dict.fromkeys(["tileweave", "tileweave_recipes", "tileweave_transformers"]))
from transformers import AutoModelForCausalLM, pipeline

for folder in sys.argv[1:]:
    writer = pipeline("text-generation", folder, trust_remote_code=True, device="cpu")
    model, tokens = writer.model, torch.tensor([list(b"the value of the object ")] * 2)
    assert type(model).__module__.startswith("transformers_modules."), type(model)
    mask = torch.ones_like(tokens)
    mask[1, :5] = 0
    texts = [
        model.generate(tokens, attention_mask=mask, max_new_tokens=6, do_sample=False, **how)
        for how in ({"use_cache": False}, {}, {"cache_implementation": "static"})
    ]
    assert texts[0].tolist() == texts[1].tolist() == texts[2].tolist()
    [alone] = writer("alue of the object ", max_new_tokens=6, do_sample=False)
    assert alone["generated_text"].encode() == bytes(texts[0][1, 5:].tolist())
    model.save_pretrained(f"{folder}.again")
    model = AutoModelForCausalLM.from_pretrained(f"{folder}.again", trust_remote_code=True)
    torch.save(model(torch.load("tokens.pt")).logits, f"{folder}.pt")
"""


@pytest.mark.full
def test_released_runs_with_mhc_generate_without_tileweave(tmp_path, monkeypatch):
    """Each release trained both forms, and logged the validation loss of its own code."""
    with tarfile.open(Path(__file__).parent / "formats/runs-mhc-v1-v2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    runs = sorted(tmp_path.glob("v?-*"))
    assert len(runs) == 4
    folders = [f"{run.name}.hf" for run in runs]
    for run, folder in zip(runs, folders, strict=True):
        assert cli.main(["export", str(run), folder]) == 0
    torch.save(token_batch(0), "tokens.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_TILEWEAVE, *folders], check=True, timeout=200)
    for run, (loss, logits) in zip(runs, use(runs), strict=True):
        assert loss == pytest.approx(read_metrics(run)[-1]["validation_loss"], abs=1e-5), run.name
        assert relative_error(torch.load(f"{run}.hf.pt"), logits) < 1e-5, run.name


@pytest.mark.full
def test_an_export_with_its_own_code_is_fine_tuned_without_running_that(tmp_path):
    train(tmp_path, {"run": f"{MEGATRON} {SHIFTED} {CLAMP}"})
    source = exported(tmp_path / "run")
    [code] = tmp_path.glob("run.hf/*.py")
    original = code.read_text()
    code.write_text("raise SystemExit('the code of the folder has run')")
    start = f"{DEEPSPEED} model.pretrained={code.parent} data.tokenizer={code.parent} layout.ep=1"
    train(tmp_path, {"lora": f"{start} framework.lora_rank=2", "same": f"{start} train.lr=0"})
    assert_usable(tmp_path, {"lora": OWN})
    torch.testing.assert_close(exported(tmp_path / "same").state_dict(), source.state_dict())
    [saved] = tmp_path.glob("same/checkpoints/*/deepspeed/huggingface")
    for folder in (tmp_path / "lora.hf", tmp_path / "same.hf", saved):
        assert (folder / code.name).read_text() == original
        assert "auto_map" in json.loads((folder / "config.json").read_text())
    [first, second] = (read_metrics(tmp_path / n)[-1]["validation_loss"] for n in ("run", "same"))
    assert second == pytest.approx(first, abs=1e-5)
