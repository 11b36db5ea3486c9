"""`tileweave evaluate`, `sample` and `export`, and Megatron's `model.pretrained`.

Stock transformers is the oracle for the logits.
"""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes import cli
from tileweave_recipes.compose import load_config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.training import loop, losses
from tileweave_testing.chats import save_chats, save_tokenizer
from tileweave_testing.jobs import TOY, Session, run_command
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.transformers_cases import tiny_model, token_batch

CPU = torch.device("cpu")
SMALL = """train.device=cpu train.tensorboard=false train.steps=3 train.warmup_steps=1
    train.seq_length=12 train.global_batch_size=4 train.validation_batches=2 model.init_std=0.2
    model.hidden_size=24 model.head_dim=8 model.num_kv_heads=2 model.expert_size=16
    model.shared_expert_size=32 model.dense_size=14 model.sinkhorn_iters=3 model.mhc=none"""
LATENT = """model.latent_attention={query_rank:16,key_value_rank:10,rope_dim:4,value_dim:6}
    model.qk_norm=true model.num_layers=3 model.num_dense_layers=1"""
SIGMOID = "model.sigmoid_router={num_groups:4,groups_per_token:2,scale:2.5,bias_rate:0.05} "
SIGMOID += "model.top_k=4"
MEGATRON, DEEPSPEED = "framework=megatron", "framework=deepspeed"
ZERO_3 = f"{DEEPSPEED} framework.autoep=true framework.zero_stage=3"
TP, PP = "layout.ep=1 layout.tp=2", "layout.ep=1 layout.pp=2 train.micro_batch_size=2"
QWEN3 = "model.qk_norm=true model.shared_expert_size=0 model.tie_embeddings=true"
CLASSIC, SHIFTED = "model.mhc=classic", "model.mhc=shifted"
CLAMP, OWN = "model.swiglu_limit=0.5 model.num_dense_layers=1", "tileweave"
ODD_GROUPS = "model.sigmoid_router={num_groups:2,groups_per_token:1,bias_rate:0.05} model.top_k=3"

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


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def _train(rank, configs):
    """At its usual start, mHC keeps the streams so alike that a wrong mix would not show."""
    from megatron.core.transformer.hyper_connection import HyperConnectionModule

    init_weights = HyperConnectionModule._init_weights

    def start_strong(self):
        init_weights(self)
        for alpha, value in [(self.alpha_pre, 1.5), (self.alpha_post, 1), (self.alpha_res, 0.5)]:
            alpha.data.fill_(value)

    with (
        patch.object(HyperConnectionModule, "_init_weights", start_strong),
        patch("tileweave.mhc.module._INITIAL_ALPHA", 1),
    ):
        for folder, config in configs.items():
            loop.train(config, folder)


def train(root, jobs):
    common = f"{SMALL} data.cache_dir={root}/cache"
    configs = {
        root / name: load_config(f"{common} {words}".split()) for name, words in jobs.items()
    }
    run_ranks(next(iter(configs.values())).layout.num_ranks, _train, configs)


def _use(rank, runs):
    results = []
    for run, data in runs:
        with closing(run.load(CPU)) as model:
            loss = losses.validate(run.config, model, data, CPU).mean
            results.append((loss, model.logits(token_batch(0))))
    return results


def use(folders, words=""):
    """Each run's validation loss, and its logits for some tokens."""
    runs = [Run.open(folder, ["train.device=cpu", *words.split()]) for folder in folders]
    runs = [(run, Batches(run.config)) for run in runs]
    return run_ranks(runs[0][0].config.layout.num_ranks, _use, runs)[-1]


def exported(folder):
    export(Run.open(folder, [], loads=False), target := folder.with_name(f"{folder.name}.hf"))
    [kind] = json.loads((target / "config.json").read_text())["architectures"]
    loader = getattr(transformers, kind, transformers.AutoModelForCausalLM)
    model, report = loader.from_pretrained(target, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_usable(root, families):
    """On one rank, whatever the run had."""
    for name, (loss, logits) in zip(families, use([root / name for name in families]), strict=True):
        is_exact = not name.endswith("16")
        logged = read_metrics(root / name)[-1]["validation_loss"]
        assert loss == pytest.approx(logged, abs=1e-5 if is_exact else 1e-2), name
        model, tokens = exported(root / name), token_batch(0)
        assert model.config.model_type == families[name], name
        cache = transformers.DynamicCache(config=model.config)
        in_parts = [model(part, cache=cache).logits for part in tokens.tensor_split([5, 6], 1)]
        for theirs in (model(tokens).logits, torch.cat(in_parts, 1)):
            # In 16 bits, a token that changes its route is far off, so the median token is taken.
            errors = sorted(map(relative_error, theirs.flatten(0, 1), logits.flatten(0, 1)))
            assert errors[-1] < 1e-4 if is_exact else errors[len(errors) // 2] < 0.05, name
        if form := {"classic": "shifted", "shifted": "classic"}.get(
            getattr(model.config, "hc_form", None)
        ):
            other = type(model).from_pretrained(model.name_or_path, hc_form=form)
            assert relative_error(other(tokens).logits, logits) > 0.05, name
            weight = model.model.layers[0].ffn_hc.fn
            assert not torch.equal(weight, weight.bfloat16().float()), f"{name} is rounded"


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


@pytest.fixture
def released(tmp_path):
    """Runs of the first release at ep 2 and tp 2, without DeepSpeed's optimizer files."""
    with tarfile.open(Path(__file__).parent / "formats/runs-v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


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


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def figure(output, name):
    return float(re.search(f"{name} +([\\d.]+)", output)[1])


@pytest.mark.parametrize("framework", [DEEPSPEED, pytest.param(MEGATRON, marks=pytest.mark.full)])
def test_the_way_from_a_text_to_a_hugging_face_folder(tmp_path, framework):
    (tmp_path / "book.txt").write_text("Grüße aus Köln. " * 200)
    (tmp_path / "other.txt").write_text("aus Köln")
    words = f"{SMALL} {framework} model.num_layers=1 layout=single train.steps=30 train.lr=0.02"
    with Session(tmp_path) as session:
        session.run("train", *words.split(), "data.path=book.txt", "hydra.run.dir=run")
        before = files(tmp_path / "run")
        held_out = session.run("evaluate", "run")
        other = session.run("evaluate", "run", "data.path=other.txt")
        greedy = session.run("sample", "run", "--prompt", "Grüße", "--max-tokens=21")
        warm = ("sample", "run", "--temperature=3", "--max-tokens=20")
        drawn = [session.run(*warm, f"--seed={seed}")[-30:] for seed in (1, 1, 2)]
        session.run("export", "run", "model")
    assert files(tmp_path / "run") == before
    logged = read_metrics(tmp_path / "run")[-1]["validation_loss"]
    assert figure(held_out, "loss") == pytest.approx(logged, abs=1e-6)
    assert figure(held_out, "perplexity") == pytest.approx(torch.e**logged, abs=1e-4)
    assert "\nGrüße aus Köln. Grüße a\n" in f"\n{greedy}"
    assert drawn[0] == drawn[1] != drawn[2]

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    every_kind = "aus Köln\n\t  e\u0301 , 日本語 🙂\0"
    assert tokenizer.decode(ids := tokenizer.encode(every_kind)) == every_kind
    assert bytes(ids) == every_kind.encode()
    text = tokenizer("aus Köln\n", return_tensors="pt").input_ids
    assert figure(other, "loss") == pytest.approx(model(text, labels=text).loss.item(), abs=1e-5)
    assert tokenizer.decode(model.generate(text[:, :3], max_new_tokens=7)[0]) == "aus Köln."


@pytest.mark.full
def test_a_chat_model_answers_and_stops(tmp_path):
    chats, tokenizer = save_chats(tmp_path / "chats.jsonl"), save_tokenizer(tmp_path / "tokenizer")
    words = f"data.path={chats} data.tokenizer={tokenizer} train.steps=40 train.lr=0.02"
    train(tmp_path, {"run": f"{words} train.seq_length=32"})
    for layout in ("layout.pp=2", "layout.tp=2"):
        words = ["--chat", "--prompt=a b", "train.device=cpu", layout]
        assert run_command(tmp_path, "sample", "run", *words).endswith("hmm ü\n")
    assert exported(tmp_path / "run").generation_config.eos_token_id == [0, 1]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run.hf").chat_template


@pytest.mark.full
def test_a_plug_in_framework_is_evaluated_and_refuses_the_rest(tmp_path):
    with Session(tmp_path) as session:
        session.run("train", *TOY, "train.steps=2", "hydra.run.dir=run", "checkpoint.dir=saved")
        loss = figure(session.run("evaluate", "run"), "loss")
        assert "gives no logits" in session.run("sample", "run", code=1)
        assert "framework=toy cannot export" in session.run("export", "run", "model", code=1)
    assert loss == pytest.approx(read_metrics(tmp_path / "run")[-1]["validation_loss"], abs=1e-5)


def edit_state(run, change):
    [path] = run.glob("checkpoints/*/state.json")
    state = json.loads(path.read_text())
    change(state["config"])
    path.write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("evaluate absent", "absent is not a folder"),
        ("sample m/checkpoints/step-00000060/megatron", "there is no complete checkpoint"),
        ("evaluate .", "not one job's folder; name one, such as .*/m$"),
        ("evaluate m model.top_k=1", "model.top_k cannot be set"),
        ("evaluate m data.pth=a", "data.pth"),
        ("evaluate m data.path=absent", "data.path=absent"),
        ("evaluate m layout.ep=3", "layout.ep=3 does not divide"),
        ("evaluate m data.validation_fraction=0", "held out no data"),
        ("sample m --chat", "has no chat template"),
        ("sample m --prompt \udcff", "--prompt holds .* bytes that do not decode"),
        ("export m d", "d exists, and is not an empty folder"),
    ],
)
def test_a_mistake_names_itself(released, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(released)
    assert cli.main(words.split()) == 1
    assert re.search(complaint, capsys.readouterr().err, re.MULTILINE)


def test_a_run_that_cannot_be_exported_leaves_no_folder(released, capsys):
    def refusal(name):
        assert cli.main(["export", str(released / name), str(released / "model")]) == 1
        assert sorted(path.name for path in released.iterdir()) == ["d", "m"]
        return capsys.readouterr().err

    next(released.glob("d/**/layer_0_expert_1_mp_rank_01*")).write_bytes(b"PK")
    assert "layer_0_expert_1_mp_rank_01_model_states.pt is missing or damaged" in refusal("d")
    next(released.glob("m/**/__0_0.distcp")).unlink()
    assert "__0_0.distcp" in refusal("m")
    tokens = Path(__file__).parents[1] / "packages/recipes/tests/formats/tokens"
    edit_state(released / "m", lambda config: config["data"].update(path=str(tokens)))
    assert "name their tokenizer" in refusal("m")
    edit_state(released / "m", lambda config: config.pop("train"))
    assert "is damaged: its state.json lacks 'train'" in refusal("m")


@pytest.mark.full
def test_damage_is_named_with_an_older_checkpoint(tmp_path, capsys):
    tiny_model("mixtral").save_pretrained(tmp_path / "source")
    train(tmp_path, {"run": f"{DEEPSPEED} model.pretrained={tmp_path}/source checkpoint.every=2"})
    saved = tmp_path / "run/checkpoints/step-00000003/deepspeed/huggingface"
    with (saved / "model.safetensors").open("r+b") as stream:
        stream.seek(20000)
        stream.write(bytes(4096))
    for words in (["evaluate"], ["sample"], ["export", str(tmp_path / "model")]):
        assert cli.main([words[0], str(tmp_path / "run"), *words[1:]]) == 1
        message = r"model\.safetensors does not match .* name \S+/step-00000002$"
        assert re.search(message, capsys.readouterr().err)
    saved.rename(tmp_path / "moved")
    assert cli.main(["evaluate", str(tmp_path / "run")]) == 1
    assert "if it was moved, put it back" in capsys.readouterr().err


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_export_runs_no_pickle_and_says_that_checksums_are_missing(released, capsys, caplog):
    trap = MakesFolder(released / "ran")
    torch.save(trap, next(released.glob("d/**/mp_rank_00_model_states.pt")))
    next(released.glob("m/**/.metadata")).write_bytes(pickle.dumps(trap))
    for name in "dm":
        assert cli.main(["export", str(released / name), str(released / "model")]) == 1
        assert "a pickle in it calls posix.mkdir" in capsys.readouterr().err
    assert "has no checksums.json" in caplog.text
    assert not (released / "ran").exists()


def _plant_in_distributed_checkpoint(folder, trap):
    """In place of each object that is no tensor."""
    index = pickle.loads((folder / ".metadata").read_bytes())
    torch.save(trap, planted := folder / "planted.distcp")
    for key, place in index.storage_data.items():
        if not hasattr(index.state_dict_metadata[key.fqn], "size"):
            place.relative_path, place.offset, place.length = (
                planted.name,
                0,
                planted.stat().st_size,
            )
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.full
@pytest.mark.parametrize("framework", [MEGATRON, DEEPSPEED])
def test_no_command_runs_a_checkpoints_pickle(tmp_path, framework):
    words, trap = f"{SMALL} {framework} layout.ep=1".split(), MakesFolder(tmp_path / "ran")
    with Session(tmp_path) as session:
        session.run("train", *words, "hydra.run.dir=run")
        [saved] = tmp_path.glob("run/checkpoints/*")
        (saved / "checksums.json").unlink()
        if framework == MEGATRON:
            _plant_in_distributed_checkpoint(saved / "megatron", trap)
        for path in saved.glob("deepspeed/*/*_states.pt"):
            torch.save(trap, path)
        resume = ["train", *words, "train.steps=4", "hydra.run.dir=run"]
        for command in (["evaluate", "run"], ["sample", "run"], resume):
            output = session.run(*command, code=1)
            assert "a pickle in it calls posix.mkdir" in output, command
            assert "has no checksums.json" in output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("moves_done", [0, 2])
def test_a_killed_export_can_be_repeated(released, monkeypatch, moves_done):
    """A copy of the folder at some moment is what a SIGKILL at that moment leaves."""
    rename, moves = Path.rename, []

    def copy_once(path, target):
        if len(moves) == moves_done:
            shutil.copytree(released / "whole", released / "killed")
        moves.append(path)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", copy_once)
    words = ["export", str(released / "d")]
    assert cli.main([*words, str(released / "whole")]) == 0
    (notes := released / "killed/notes.txt").touch()
    assert cli.main([*words, str(released / "killed")]) == 1
    notes.unlink()
    assert cli.main([*words, str(released / "killed")]) == 0
    assert sorted(os.listdir(released / "killed")) == sorted(os.listdir(released / "whole"))
    assert cli.main([*words, str(released / "killed")]) == 1
