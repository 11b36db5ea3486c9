"""`model=deepseek-v4-flash`: its sizes, its training, and its way to transformers and back."""

import json
import shutil

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from tileweave_recipes.cli import main
from tileweave_recipes.compose import load_config
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers import NO_LABEL, Batch, load_framework
from tileweave_recipes.trainers.huggingface.deepseek_v4 import to_transformers
from tileweave_recipes.training import loop
from tileweave_testing.jobs import trace
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.megatron_settings import SMALL_V4
from tileweave_testing.ranks import PRELOAD

if not torch.cuda.device_count():  # As for Megatron itself.
    PRELOAD.append("transformers.models.deepseek_v4.modeling_deepseek_v4")

JOB = """
    train.device=cpu train.tensorboard=false train.steps=4 train.warmup_steps=1 train.lr=0.01
    train.seq_length=136 train.global_batch_size=2 train.validate_every=4 train.validation_batches=1
    layout.ep=1
"""
TOKENS = torch.randint(256, (2, 261), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def configure(root, job):
    return load_config(f"{JOB} data.cache_dir={root}/cache {job}".split())


def _train(rank, jobs):
    for folder, config in jobs.items():
        loop.train(config, folder)


def train(root, num_ranks, **jobs):
    run_ranks(num_ranks, _train, {root / name: configure(root, job) for name, job in jobs.items()})
    return {name: read_metrics(root / name) for name in jobs}


def figures(rows):
    return [row[name] for row in rows for name in ("loss", "grad_norm")]


def weights_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("v4")


@pytest.fixture(scope="module")
def runs(root):
    job = f"{SMALL_V4} layout.ep=2"
    return train(
        root,
        2,
        ours=f"{job} checkpoint.every=2",
        stock=f"{job} kernels=stock checkpoint.at_end=false",
        again=f"{job} checkpoint.resume={root}/ours/checkpoints/step-00000002",
    )


def _export(rank, run, target):
    export(run, target)


def exported(job, target, *overrides):
    run_ranks(1, _export, Run.open(job / "checkpoints", overrides), target)
    return target


@pytest.fixture(scope="module")
def folder(root, runs):
    return exported(root / "ours", root / "folder")


def test_it_trains_as_stock_and_resumes_exactly(runs):
    assert figures(runs["ours"]) == pytest.approx(figures(runs["stock"]), rel=1e-4)
    assert runs["ours"][-1]["validation_loss"] < runs["ours"][0]["loss"]
    assert trace(runs["again"]) == trace(runs["ours"][2:])


def _logits(rank, config, saved, folder):
    """Megatron's and transformers'."""
    from transformers import AutoModelForCausalLM

    from tileweave_recipes.trainers.megatron.trainer import MegatronModel

    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(theirs).__name__ == "DeepseekV4ForCausalLM"
    assert not any(report.values())
    with torch.no_grad():
        expected = theirs(TOKENS).logits
    model = MegatronModel(config, CPU, saved)
    return model.logits(TOKENS), expected


def test_the_export_gives_the_same_logits(root, folder):
    run = Run.open(root / "ours/checkpoints", [])
    [(ours, theirs)] = run_ranks(1, _logits, run.config, run.folder, folder)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = weights_in(folder)
    counted = [t.numel() for k, t in weights.items() if not k.endswith(("tid2eid", "gate.bias"))]
    assert sum(counted) == estimate(run.config).num_parameters
    assert weights["layers.1.ffn.gate.bias"].any()
    assert weights["mtp.0.hnorm.weight"].std() > 0  # It began as ones.
    assert weights["layers.1.attn.indexer.compressor.norm.weight"].std() > 0


@pytest.mark.full
def test_a_job_starts_from_the_export_and_gives_it_back(root, folder):
    source = shutil.copytree(folder, root / "source")
    first = min(source.glob("*.safetensors"))
    save_file(load_file(first) | {"mtp.7.other": torch.ones(3)}, first, {"format": "pt"})
    job = f"model.pretrained={source} model.deepseek_v4.bias_rate=0"
    train(root, 2, still=f"{job} layout.ep=2 train.lr=0 train.steps=1")
    expected = weights_in(source)
    shutil.rmtree(source)
    back = exported(root / "still", root / "back")
    torch.testing.assert_close(weights_in(back), expected, atol=0, rtol=0)
    assert json.loads((back / "config.json").read_text()) == json.loads(
        (folder / "config.json").read_text()
    )


@pytest.mark.full
def test_weights_that_no_loss_reaches_do_not_decay(root, folder):
    job = f"model.pretrained={folder} model.deepseek_v4.index_loss_weight=0 train.weight_decay=0.1"
    train(root, 1, short=f"{job} train.seq_length=127 train.steps=1")
    before, after = weights_in(folder), weights_in(exported(root / "short", root / "short_folder"))
    matrices = [key for key, t in before.items() if t.ndim == 2 and t.is_floating_point()]
    idle = {key for key in matrices if ".indexer." in key or "layers.2.attn.compressor." in key}
    assert len(idle) == 8
    assert {key for key in matrices if torch.equal(before[key], after[key])} == idle
    rows = train(root, 1, longer=f"{job} train.steps=2 checkpoint.resume={root}/short")
    assert [row["step"] for row in rows["longer"]] == [2]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.0.ffn.gate.tid2eid", torch.zeros(256, 2, dtype=torch.int64), "different experts"),
        ("layers.1.ffn.experts.2.w3.weight", torch.zeros(17, 32), "does not fit its config"),
        ("layers.2.attn.attn_sink", None, "has no weights for layers.2.attn.attn_sink"),
    ],
)
@pytest.mark.full
def test_weights_that_do_not_fit_are_refused(tmp_path, folder, name, tensor, message):
    weights = {k: v for k, v in (weights_in(folder) | {name: tensor}).items() if v is not None}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(AssertionError, match=f"ValueError: model.pretrained=.*{message}"):
        train(tmp_path, 1, job=f"model.pretrained={tmp_path}")


def _save_random_model(rank, folder, original_names):
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "head_dim": 16, "index_head_dim": 8, "qk_rope_head_dim": 4}
    sizes |= {"num_attention_heads": 2, "o_groups": 2, "o_lora_rank": 8, "q_lora_rank": 8}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    sizes |= {"num_hidden_layers": 3, "compress_ratios": [128, 4, 0], "num_hash_layers": 1}
    sizes |= {"vocab_size": 256, "sliding_window": 5, "index_topk": 3, "swiglu_limit": 0.5}
    model = DeepseekV4ForCausalLM(DeepseekV4Config(**sizes))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(256, 4).topk(2).indices)
        else:
            tensor.add_(torch.randn_like(tensor) / 10)
    model.save_pretrained(folder, save_original_format=original_names)


@pytest.mark.full
@pytest.mark.parametrize("original_names", [True, False])
def test_a_model_that_transformers_saved_starts_with_its_logits(tmp_path, original_names):
    run_ranks(1, _save_random_model, tmp_path, original_names)
    config = configure(tmp_path, f"model.pretrained={tmp_path} layout.ep=2")
    assert config.model.deepseek_v4.num_prediction_layers == 0
    for ours, theirs in run_ranks(2, _logits, config, None, tmp_path):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.full
def test_other_layouts_and_dispatch_give_the_same_run(root, runs):
    others = train(
        root,
        2,
        pp2=f"{SMALL_V4} layout.pp=2 train.micro_batch_size=1 train.recompute=true",
        sorted=f"{SMALL_V4} layout.ep=2 framework.dispatch=megatron",
        pp2_later=f"{SMALL_V4} layout.pp=2 checkpoint.resume={root}/ours/checkpoints/step-00000002",
    )
    for rows in others.values():
        expected = runs["ours"][-len(rows) :]
        assert figures(rows) == pytest.approx(figures(expected), rel=1e-4)
        assert rows[0]["expert_load"] == expected[0]["expert_load"]


@pytest.mark.full
def test_bfloat16_resumes_exactly_and_exports(root):
    job = f"{SMALL_V4} layout.ep=2 train.dtype=bfloat16"
    resume = f"checkpoint.resume={root}/half/checkpoints/step-00000002"
    rows = train(root, 2, half=f"{job} checkpoint.every=2", half_again=f"{job} {resume}")
    assert trace(rows["half_again"]) == trace(rows["half"][2:])
    weights = weights_in(exported(root / "half", root / "half_folder"))
    assert weights["layers.0.ffn.experts.3.w3.weight"].dtype == torch.bfloat16
    assert weights["layers.0.hc_ffn_fn"].dtype == torch.float32


def _gradient_norms(rank, configs):
    labels = TOKENS[:, 1:17].clone()
    labels[0, :12] = NO_LABEL
    norms = []
    for config in configs:
        size = config.train.micro_batch_size
        trainer = load_framework("megatron").build(config, CPU)
        batches = [*map(Batch, TOKENS[:, :16].split(size), labels.split(size))]
        norms.append(trainer.train_step(batches, 0).grad_norm)
        trainer.close()
        dist.barrier()
    return norms


@pytest.mark.full
def test_the_prediction_loss_weighs_every_label_alike(root):
    jobs = [
        f"{SMALL_V4} model.deepseek_v4.prediction_loss_weight={share} train.micro_batch_size={size}"
        for share, size in ((1, 2), (1, 1), (0, 2))
    ]
    [(whole, split, without)] = run_ranks(1, _gradient_norms, [configure(root, j) for j in jobs])
    assert split == pytest.approx(whole, rel=1e-5)
    assert 1.1 < whole / without < 2.5


def test_the_full_size_has_transformers_default_shape_and_a_layout(capsys):
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    job = "model=deepseek-v4-flash dry_run=true model.deepseek_v4.num_prediction_layers=0"
    config = load_config(job.split())
    ours, defaults = to_transformers(config.model, config.model.deepseek_v4), DeepseekV4Config()
    assert {key for key, value in defaults.to_dict().items() if ours.to_dict()[key] != value} == {
        *("layer_types", "rope_parameters", "num_nextn_predict_layers"),
        *("bos_token_id", "eos_token_id"),
    }
    with torch.device("meta"):
        assert estimate(config).num_parameters == DeepseekV4ForCausalLM(ours).num_parameters()
    assert round(estimate(config).num_parameters / 1e9) == 284
    assert not main(["layouts", "model=deepseek-v4-flash", "--devices=256", "layout.ep=64"])
    assert "tileweave train recipe=deepseek-v4-flash" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("layout.tp=2 model.num_kv_heads=2", "needs model.num_kv_heads=1 and layout.tp=1"),
        ("model.mhc=none model.top_k=1", "model.mhc=classic and a model.top_k of 2 or more"),
        ("model.head_dim=8", "rope_dim below model.head_dim=8"),
        ("model.deepseek_v4.compress_ratios=[0,4,8]", "of 0, 4 or 128 for 3 layers"),
        ("model.deepseek_v4.output_groups=3", "output_groups=3 does not divide"),
        ("model.deepseek_v4.window=0", "window=0 must be finite and positive"),
        ("layout.pp=3 model.deepseek_v4.num_hash_layers=2", "must hold all"),
        ("framework=deepspeed", "needs framework=megatron"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, job, message):
    with pytest.raises(ValueError, match=message):
        configure(tmp_path, f"{SMALL_V4} {job}")


@pytest.mark.parametrize(
    "change",
    [
        {"quantization_config": {"quant_method": "fp8"}},
        {"scoring_func": "sigmoid"},
        {"mlp_layer_types": ["moe", "hash_moe", "moe"]},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ],
    ids=min,
)
def test_a_model_that_megatron_would_compute_otherwise_is_refused(tmp_path, folder, change):
    settings = json.loads((folder / "config.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"needs framework=deepspeed, as it has {min(change)}="):
        configure(tmp_path, f"model.pretrained={tmp_path}")
