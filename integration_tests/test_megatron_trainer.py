"""`tileweave train` and `tileweave bench step` on Megatron-Core."""

import json
import tarfile
from functools import partial
from pathlib import Path

import pytest

from tileweave_bench.step_jobs import contenders
from tileweave_recipes.compose import load_config
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.training import loop
from tileweave_testing.jobs import run_command, trace
from tileweave_testing.megatron_cases import run_ranks

SHORT = "train.steps=10 train.seq_length=16 train.global_batch_size=4 train.validate_every=0"
LATENT = """
    +model.latent_attention={query_rank:16,key_value_rank:16,rope_dim:8,value_dim:16}
    model.num_dense_layers=1 model.tie_embeddings=true model.swiglu_limit=0.2
"""
UNEVEN = """
    model.num_layers=3 model.hidden_size=32 model.sinkhorn_iters=2 train.micro_batch_size=2
    model.sigmoid_router={num_groups:4,groups_per_token:2,scale:2.5,bias_rate:0.02} model.top_k=4
"""


def train_all(rank, jobs):
    for folder, config in jobs.items():
        loop.train(config, folder)


def train(root, num_ranks, **jobs):
    """Each job's metrics, by name."""
    common = f"{SHORT} train.device=cpu train.tensorboard=false data.cache_dir={root}/cache"
    configs = {
        root / name: load_config(f"{common} kernels=torch layout.ep=1 {job}".split())
        for name, job in jobs.items()
    }
    run_ranks(num_ranks, train_all, configs)
    return {name: read_metrics(root / name) for name in jobs}


def resuming(root, name):
    return f"checkpoint.resume={root}/{name}/checkpoints/step-00000005 checkpoint.at_end=false"


def assert_agree(actual, expected, close=1e-4):
    assert [row["step"] for row in actual] == [row["step"] for row in expected] != []
    for figure in ("loss", "grad_norm"):
        # A step that overflows in FP16 has no norm, and both runs must skip it.
        values = [[row[figure] or -1 for row in rows] for rows in (actual, expected)]
        assert values[0] == pytest.approx(values[1], abs=close, rel=1e-5), figure


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def runs(root):
    unsaved = "checkpoint.at_end=false"
    alone = train(
        root,
        1,
        ep1="checkpoint.every=5",
        stock_ep1=f"kernels=stock {unsaved}",
        sigmoid=f"{UNEVEN} kernels=stock checkpoint.every=5",
    )
    paired = train(
        root,
        2,
        ep2="layout.ep=2 checkpoint.every=5",
        stock_ep2=f"layout.ep=2 kernels=stock {unsaved}",
        tp2=f"layout.tp=2 {unsaved}",
        pp2=f"layout.pp=2 train.micro_batch_size=2 train.recompute=true {unsaved}",
        uneven=f"{UNEVEN} layout.pp=2 {resuming(root, 'sigmoid')}",
        ep2_again=f"layout.ep=2 {resuming(root, 'ep2')}",
        stock_ep2_after_ep1=f"layout.ep=2 kernels=stock {resuming(root, 'ep1')}",
        megatrons_dispatch=f"layout.ep=2 framework.dispatch=megatron {resuming(root, 'ep1')}",
    )
    return alone | paired | train(root, 1, ep1_after_ep2=resuming(root, "ep2"))


@pytest.mark.parametrize("layout", ["ep1", "ep2"])
def test_ten_steps_agree_with_stock(runs, layout):
    assert_agree(runs[layout], runs[f"stock_{layout}"])


@pytest.mark.parametrize("layout", ["ep2", "tp2", "pp2"])
def test_the_layout_does_not_change_the_run(runs, layout):
    assert_agree(runs[layout], runs["ep1"])
    assert runs[layout][0]["expert_load"] == runs["ep1"][0]["expert_load"]


def test_a_resumed_run_equals_an_unbroken_one(runs):
    assert trace(runs["ep2_again"]) == trace(runs["ep2"][5:])


@pytest.mark.parametrize("name", ["ep1_after_ep2", "stock_ep2_after_ep1", "megatrons_dispatch"])
def test_a_run_resumes_under_another_layout(runs, name):
    assert_agree(runs[name], runs["ep1"][5:])


def test_uneven_stages_carry_on_a_run_and_its_expert_biases(runs):
    assert_agree(runs["uneven"], runs["sigmoid"][5:])


@pytest.mark.full
@pytest.mark.parametrize(
    ("job", "close"),
    [(LATENT, 1e-4), ("train.dtype=bfloat16", 0.2), ("train.dtype=float16 model.mhc=none", 0.1)],
    ids=["latent_attention", "bfloat16", "float16"],
)
def test_other_models_and_dtypes_agree_with_stock_and_resume(tmp_path, job, close):
    job += " layout.ep=2"
    runs = partial(train, tmp_path, 2)
    first = runs(ours=f"{job} checkpoint.every=5", stock=f"{job} kernels=stock")
    assert_agree(first["ours"], first["stock"], close)
    assert trace(runs(again=f"{job} {resuming(tmp_path, 'ours')}")["again"]) == trace(
        first["ours"][5:]
    )


@pytest.mark.full
def test_a_run_of_the_first_release_resumes_under_each_dispatch(tmp_path):
    with tarfile.open(Path(__file__).parent / "formats/runs-v1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    job = " ".join(json.loads((tmp_path / "m/job.json").read_text())["overrides"])
    job += f" layout=single layout.ep=2 train.steps=63 checkpoint.resume={tmp_path}/m/checkpoints"
    ways = {way: f"{job} framework.dispatch={way}" for way in ("tileweave", "megatron")}
    runs = train(tmp_path, 2, stock=f"{job} kernels=stock", **ways)
    assert [row["loss"] < 4 for row in runs["stock"]] == [True] * 3  # Untrained, it is 5.5.
    for way in ways:
        assert_agree(runs[way], runs["stock"])


@pytest.mark.full
def test_the_shifted_form_trains_alike_in_a_pipeline(tmp_path):
    job = "model.mhc=shifted train.micro_batch_size=2"
    job += " model.num_layers=4"
    runs = train(
        tmp_path, 2, ep2=f"{job} layout.ep=2", pp2=f"{job} layout.pp=2 layout.stages=[1,3]"
    )
    assert_agree(runs["pp2"], runs["ep2"])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("kernels=stock model.mhc=shifted", "have no model.mhc=shifted"),
        ("layout.tp=2 model.expert_size=63", "layout.tp=2 does not divide model.expert_size=63"),
        ("layout.tp=2 train.seq_length=15", "does not divide train.seq_length=15"),
        ("framework.dispatcher=flex", "is not alltoall or allgather"),
        ("framework.dispatch=flex", "is not auto, tileweave or megatron"),
        ("framework.dispatch=megatron kernels.transport=push", "is for Tileweave's dispatch"),
        ("framework.grouped_gemm=true", "needs train.device=cuda"),
    ],
)
def test_an_impossible_job_is_refused_before_any_rank_starts(job, message):
    with pytest.raises(ValueError, match=message):
        load_config(["train.device=cpu", *job.split()])


@pytest.mark.parametrize(
    ("job", "has_engine", "expected"),
    [
        ("", True, (True, True)),
        ("", False, (False, True)),
        ("kernels=auto", True, (False, False)),
        ("train.device=cpu", True, (False, False)),
        ("model.num_streams=3", True, (True, False)),
        ("model=deepseek-v4-flash", True, (True, False)),
        ("framework.grouped_gemm=false framework.fused_mhc=false", True, (False, False)),
    ],
)
def test_stock_on_a_gpu_is_megatrons_fastest(monkeypatch, job, has_engine, expected):
    from tileweave_recipes.trainers import megatron
    from tileweave_recipes.trainers.megatron.model import transformer_config

    monkeypatch.setattr(megatron, "has_transformer_engine", lambda: has_engine)
    config = load_config(f"dry_run=true train.device=cuda kernels=stock {job}".split())
    settings = transformer_config(config)
    assert (settings.moe_grouped_gemm, settings.use_fused_mhc) == expected


@pytest.mark.full
def test_the_default_recipe_learns_english(tmp_path):
    run_command(tmp_path, "train", "train.device=cpu", "train.steps=35", "hydra.run.dir=run")
    assert read_metrics(tmp_path / "run")[-1]["loss"] < 3.0


@pytest.mark.full
def test_the_benchmark_names_its_stock_layers_and_keeps_overrides():
    found = contenders(["train.device=cpu", "model.top_k=2"])
    assert [contender.name for contender in found if contender.case.endswith("no mHC")] == [
        "SequentialMLP, alltoall",
        "SequentialMLP, allgather",
        "Tileweave",
        "Tileweave in MoELayer",
    ]
    assert {(job.layout.ep, job.model.top_k, job.model.num_experts) for *_, job in found} == {
        (2, 2, 32)
    }
    with pytest.raises(ValueError, match="kernels=stock is always measured"):
        contenders(["train.device=cpu", "kernels=stock"])


@pytest.mark.full
@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_the_benchmark_times_the_same_model_on_each_contender(tmp_path, monkeypatch, framework):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    job = (f"framework={framework}", "model=tiny", "train.device=cpu", *SHORT.split())
    run_command(tmp_path, "bench", "step", *job, "--steps=1", "--output=report")
    results = json.loads((tmp_path / "report/step.json").read_text())["results"]
    figures = [result["figures"] for result in results]
    assert len(figures) >= 3
    for row in figures:
        assert row["first_loss"] == pytest.approx(figures[0]["first_loss"], abs=1e-4)
        assert row["tokens_per_second"] == pytest.approx(64e3 / row["step_ms"])
        assert row["peak_mib"] > 1
