"""`framework=deepspeed` in the training loop: parity, resume and fine-tuning."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tileweave_recipes.compose import load_config
from tileweave_recipes.data.batches import Batches
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers.deepspeed.checkpoint import check_sharding
from tileweave_recipes.training import checkpoints, checksums, loop
from tileweave_testing.chats import save_chats, save_tokenizer
from tileweave_testing.jobs import run_command, trace
from tileweave_testing.ranks import run_ranks
from tileweave_testing.transformers_cases import tiny_model, token_batch

SMALL = """framework=deepspeed train.device=cpu train.tensorboard=false train.steps=10
    train.seq_length=8 train.global_batch_size=4 train.warmup_steps=2 train.validation_batches=1
    checkpoint.at_end=false"""
NARROW = "model.hidden_size=32 model.head_dim=8 model.num_experts=4 model.sinkhorn_iters=3"
LATENT = "{query_rank:16,key_value_rank:8,rope_dim:4,value_dim:8}"
LORA = "model.pretrained={root}/granitemoe framework.lora_rank=4"
SIGMOID = """model.num_experts=8 model.top_k=4 model.mhc=none
    model.sigmoid_router={num_groups:4,groups_per_token:2,scale:2.5,bias_rate:0.02}"""


def job(root, words):
    return load_config(f"{SMALL} data.cache_dir={root}/cache {words}".split())


def _train_all(rank, root, jobs):
    for name, config in jobs.items():
        loop.train(config, root / name)


def train(root, **jobs):
    """Runs the jobs, which have as many ranks as each other, in one set of processes."""
    configs = {name: job(root, words) for name, words in jobs.items()}
    [num_ranks] = {config.layout.num_ranks for config in configs.values()}
    run_ranks(num_ranks, _train_all, root, configs)
    return {name: read_metrics(root / name) for name in jobs}


def assert_agree(actual, expected, label, tolerance=1e-4):
    for row, wanted in zip(actual, expected, strict=True):
        assert row["loss"] == pytest.approx(wanted["loss"], abs=tolerance), label
        assert row["grad_norm"] == pytest.approx(wanted["grad_norm"], rel=10 * tolerance), label
    assert actual[-1]["validation_loss"] == pytest.approx(wanted["validation_loss"], abs=tolerance)


def assert_agree_with_stock(root, *settings):
    jobs = {
        f"{kernels}{index}": f"{NARROW} {words} kernels={kernels}"
        for index, words in enumerate(settings)
        for kernels in ("auto", "stock")
    }
    rows = train(root, **jobs)
    for index, words in enumerate(settings):
        assert len(rows[f"auto{index}"]) == 10
        assert_agree(rows[f"auto{index}"], rows[f"stock{index}"], words)
    return [rows[f"auto{index}"] for index in range(len(settings))]


def test_ten_steps_agree_with_stock_and_between_layouts(tmp_path):
    layouts = [
        "layout.ep=2",
        "layout.ep=1 layout.tp=2",
        "framework.autoep=true framework.zero_stage=3",
    ]
    first, *others = assert_agree_with_stock(tmp_path, *layouts)
    assert first[-1]["loss"] < first[0]["loss"] - 0.3
    for layout, rows in zip(layouts[1:], others, strict=True):
        assert_agree(rows, first, layout)


@pytest.mark.full
def test_other_models_agree_with_stock(tmp_path):
    assert_agree_with_stock(
        tmp_path,
        "model.mhc=shifted model.top_k=3 model.swiglu_limit=0.1 train.recompute=true "
        "framework.zero_stage=2 train.micro_batch_size=1",
    )


@pytest.mark.full
@pytest.mark.parametrize("framework", ["deepspeed", "megatron"])
def test_answers_weigh_the_same_however_a_batch_is_split(tmp_path, framework):
    """Sequences hold unequal numbers of answers. The questions are random, and cannot be learnt."""
    words = f"{NARROW} framework={framework} model.mhc=none model.num_layers=1 train.lr=0.01"
    words += f" data.path={save_chats(tmp_path / 'chats.jsonl')} train.steps=15"
    words += f" data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')} train.global_batch_size=8"
    words += " train.seq_length=26"
    rows = train(
        tmp_path,
        whole=f"{words} layout.ep=1 layout.tp=2",
        split=f"{words} train.micro_batch_size=1",
    )
    assert_agree(rows["split"], rows["whole"], "split", tolerance=1e-3)
    assert rows["split"][-1]["validation_loss"] < 0.5


@pytest.mark.full
def test_the_sigmoid_router_agrees_with_autoeps_own(tmp_path):
    words = f"{NARROW} {SIGMOID}"
    rows = train(tmp_path, ours=words, autoep=f"{words} framework.autoep=true kernels=stock")
    assert_agree(rows["ours"], rows["autoep"], "AutoEP")


@pytest.mark.full
def test_the_sigmoid_router_trains_alike_in_every_layout_and_resumes(tmp_path):
    layouts = ["layout.ep=2", "layout.ep=1 layout.tp=2 train.recompute=true"]
    layouts += ["framework.autoep=true framework.zero_stage=3"]
    first, *others = assert_agree_with_stock(tmp_path, *(f"{SIGMOID} {w}" for w in layouts))
    for rows in others:
        assert_agree(rows, first, "layouts")
    assert_resumes(tmp_path, *(f"{SIGMOID} {w} train.dtype=bfloat16" for w in layouts[::2]))


@pytest.mark.full
def test_more_models_agree_with_stock(tmp_path):
    native, autoep, *_ = assert_agree_with_stock(
        tmp_path,
        "model.swiglu_limit=0.1",
        "model.swiglu_limit=0.1 framework.autoep=true train.recompute=true",
        "model.mhc=none model.top_k=1 model.tie_embeddings=true layout.ep=1 layout.dp=2",
        f"attention=latent model.latent_attention={LATENT} model.qk_norm=true "
        "model.num_dense_layers=1 layout.ep=1 layout.tp=2",
    )
    assert_agree(autoep, native, "AutoEP")


@pytest.mark.full
def test_ten_steps_agree_with_stock_on_four_ranks(tmp_path):
    layouts = ["layout.ep=2 layout.tp=2", "layout.ep=2 layout.dp=2"]
    runs = assert_agree_with_stock(tmp_path, *layouts)
    assert_agree(*runs, "tp against dp")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layers", ["framework.zero_stage=2", "framework.autoep=true framework.zero_stage=3"]
)
def test_triton_agrees_with_stock_on_a_gpu(tmp_path, layers):
    words = f"{SMALL} {layers} train.device=cuda layout=single kernels=triton,stock"
    run_command(
        tmp_path, "train", "-m", *words.replace("train.device=cpu", "").split(), "hydra.sweep.dir=."
    )
    assert_agree(read_metrics(tmp_path / "0"), read_metrics(tmp_path / "1"), layers)


def assert_resumes(root, *settings):
    jobs = {}
    for index, words in enumerate(settings):
        words = f"{NARROW} train.steps=4 {words}"
        jobs[f"whole{index}"] = f"{words} checkpoint.every=2"
        jobs[f"resumed{index}"] = (
            f"{words} checkpoint.resume={root}/whole{index}/checkpoints/step-00000002"
        )
    rows = train(root, **jobs)
    for index, words in enumerate(settings):
        assert trace(rows[f"resumed{index}"]) == trace(rows[f"whole{index}"])[2:], words


def test_resume_is_exact(tmp_path):
    assert_resumes(tmp_path, "train.dtype=bfloat16", "layout.ep=1 layout.tp=2")


@pytest.mark.full
def test_resume_is_exact_in_float16_and_with_autoep(tmp_path):
    assert_resumes(
        tmp_path,
        "train.dtype=float16 framework.zero_stage=2",
        "train.dtype=bfloat16 framework.autoep=true framework.zero_stage=3",
        "train.dtype=float16 framework.autoep=true",
    )


def test_a_resumed_job_uses_its_own_optimizer_settings(tmp_path):
    assert_new_settings_are_used(tmp_path, "layout.ep=1")


@pytest.mark.full
@pytest.mark.parametrize(
    "words",
    [
        "framework.zero_stage=2 train.dtype=bfloat16",
        "framework.autoep=true framework.zero_stage=3",
        "framework=megatron",
    ],
)
def test_every_kind_of_resumed_job_uses_its_own_optimizer_settings(tmp_path, words):
    assert_new_settings_are_used(tmp_path, words)


def assert_new_settings_are_used(root, words):
    """The first job's folder has a name that is also a glob pattern."""
    words = f"{NARROW} {words} model.num_layers=1 train.steps=3 train.validate_every=0"
    changes = ["weight_decay=9", "beta1=0.1", "beta2=0.1", "adam_eps=0.1", "clip_grad_norm=0.01"]
    resumed = f"{words} checkpoint.resume={root}/run[1]/checkpoints/step-00000001"
    rows = train(
        root,
        **{"run[1]": f"{words} checkpoint.every=1 checkpoint.keep=3", "same": resumed},
        **{change: f"{resumed} train.{change}" for change in changes},
    )
    assert trace(rows["same"]) == trace(rows["run[1]"])[1:]
    for change in changes:
        assert trace(rows[change])[0] == trace(rows["same"])[0], change
        assert trace(rows[change])[1] != trace(rows["same"])[1], change


@pytest.mark.parametrize("name", ["sharding.json", "sharding-v2.json"])
def test_a_stored_sharding_is_read_and_another_layout_is_refused(tmp_path, name):
    shutil.copy(Path(__file__).parent / "formats" / name, tmp_path / "sharding.json")
    check_sharding(tmp_path, job(tmp_path, "layout.ep=2 kernels=stock"))
    with pytest.raises(ValueError, match=r"resume with layout\.ep=2 framework\.zero_stage=1$"):
        check_sharding(tmp_path, job(tmp_path, "layout.ep=1 framework.zero_stage=2"))


def held_out_loss(model, config):
    losses = [
        torch.nn.functional.cross_entropy(model(batch.tokens).logits.mT, batch.labels).item()
        for rank in range(2)
        for batch in Batches(config).validation(0, rank, torch.device("cpu"))
    ]
    return sum(losses) / 2


def assert_fine_tunes(root, family, *settings, **changes):
    tiny_model(family, **changes).save_pretrained(root / "model")
    common = f"model.pretrained={root}/model train.steps=3 model.aux_loss_weight=0.01"
    jobs = {f"ours{i}": f"{common} {w} checkpoint.at_end=true" for i, w in enumerate(settings)}
    rows = train(root, stock=f"{common} layout.ep=1 layout.dp=2 kernels=stock", **jobs)
    for name, words in jobs.items():
        assert_agree(rows[name], rows["stock"], words)
        assert rows[name][0]["expert_load"] == rows["stock"][0]["expert_load"]
        [saved] = checkpoints.list_checkpoints(root / name / "checkpoints")
        moved = (saved / "deepspeed/huggingface").rename(root / name / "tuned")
        assert checksums.find_damage(saved, ["deepspeed/huggingface"]) is None
        tuned, report = transformers.AutoModelForCausalLM.from_pretrained(
            moved, output_loading_info=True
        )
        assert not any(report.values()), report
        loss = held_out_loss(tuned, job(root, words))
        assert loss == pytest.approx(rows[name][-1]["validation_loss"], abs=1e-4), words


def test_fine_tuning_agrees_with_stock_and_exports_the_trained_model(tmp_path):
    layouts = ["layout.ep=1 layout.dp=2", "layout.ep=2 framework.zero_stage=3"]
    assert_fine_tunes(tmp_path, "mixtral", *layouts, tie_word_embeddings=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", "layout.ep=2 train.recompute=true"),
        ("qwen2_moe", "layout.ep=2"),
        ("deepseek_v3", "layout.ep=2 framework.zero_stage=2"),
        ("deepseek_v4", "layout.ep=1 layout.dp=2 framework.zero_stage=3"),
        ("granitemoe", "layout.ep=1 layout.dp=2 train.recompute=true"),
    ],
)
def test_other_families_fine_tune(tmp_path, family, layout):
    assert_fine_tunes(tmp_path, family, layout)


@pytest.mark.full
def test_the_finetune_recipe_trains_only_the_named_weights(tmp_path):
    before = tiny_model("granitemoe", torch.bfloat16)
    before.save_pretrained(tmp_path / "model")
    words = (
        "recipe=finetune model.pretrained=model data.tokenizer=bytes framework.trainable=experts"
    )
    words += " train.device=cpu train.steps=2 train.seq_length=8 train.lr=0.1 hydra.run.dir=out"
    run_command(tmp_path, "train", *words.split())
    after = type(before).from_pretrained(
        tmp_path / "out/checkpoints/step-00000002/deepspeed/huggingface"
    )
    for name, weight in before.named_parameters():
        assert torch.equal(after.get_parameter(name), weight) == ("experts" not in name), name


@pytest.mark.full
@pytest.mark.parametrize(
    "words",
    [
        "framework.lora_alpha=8 framework.lora_layers=q_proj",
        "framework.zero_stage=3 train.recompute=true",
    ],
)
def test_lora_agrees_with_stock_resumes_and_saves_an_adapter_for_peft(tmp_path, words):
    tiny_model("granitemoe").save_pretrained(base := tmp_path / "model")
    words += f" model.pretrained={base} framework.lora_rank=4 layout.ep=1 layout.dp=2 train.steps=3"
    rows = train(
        tmp_path,
        stock=f"{words} kernels=stock",
        ours=f"{words} checkpoint.every=1 checkpoint.keep=3",
        resumed=f"{words} checkpoint.resume={tmp_path}/ours/checkpoints/step-00000001",
    )
    assert_agree(rows["ours"], rows["stock"], words)
    assert trace(rows["resumed"]) == trace(rows["ours"])[1:]
    saved = tmp_path / "ours/checkpoints/step-00000003/deepspeed"
    sizes = [path.stat().st_size for path in saved.rglob("*") if "states" not in path.name]
    assert max(sizes) < (base / "model.safetensors").stat().st_size / 3
    with pytest.raises(ValueError, match=r"resume with framework\.lora_rank=4$"):
        check_sharding(saved, job(tmp_path, f"{words} framework.lora_rank=2"))

    run = Run.open(tmp_path / "ours", [], loads=False)
    export(run, tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(tiny_model("granitemoe"), saved / "huggingface")
    for model in (adapted, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        loss = held_out_loss(model, job(tmp_path, words))
        assert loss == pytest.approx(rows["ours"][-1]["validation_loss"], abs=1e-4)
    run_ranks(1, _assert_loads_as, run, adapted(token_batch(0)).logits.detach())


def _assert_loads_as(rank, run, logits):
    torch.testing.assert_close(
        run.load(torch.device("cpu")).logits(token_batch(0)), logits, atol=1e-4, rtol=0
    )


def test_frozen_weights_count_for_no_optimizer_state(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    frozen = estimate(
        job(tmp_path, f"model.pretrained={tmp_path} framework.trainable=lm_head layout.ep=1")
    )
    # Two moments and ZeRO's master copy.
    assert frozen.optimizer_bytes == pytest.approx(12 * 256 * 32, rel=1e-3)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("layout.pp=2", "needs framework=megatron"),
        ("framework.zero_stage=4", "is not 1, 2 or 3"),
        ("framework.zero_stage=3", "set framework.autoep=true"),
        ("framework.autoep=true layout.tp=2", "layout.tp=2 does not work"),
        ("layout.tp=2 model.shared_expert_size=3", "shared_expert_size=3"),
        ("framework.autoep=true model.top_k=3 model.sigmoid_router.num_groups=2", "its two best"),
        ("framework.trainable=experts", "set model.pretrained"),
        ("model.pretrained={root}/granitemoe framework.trainable='*'", "not a regular expression"),
        ("model.pretrained={root}/granitemoe framework.trainable=wizard", "matches no weight"),
        ("framework.lora_rank=4", "set model.pretrained"),
        ("framework.lora_alpha=4", "lora_rank=0 must be 1 or more"),
        ("framework.lora_rank=4 framework.lora_alpha=0", "positive framework.lora_alpha"),
        (f"{LORA} framework.trainable=experts", "unset framework.trainable"),
        (f"{LORA} layout.ep=2", "does not work with AutoEP"),
        (f"{LORA} layout.ep=1 framework.lora_layers=wizard", "matches no linear layer"),
        ("model.pretrained={root}", "not a Hugging Face model's name or folder"),
        ("model.pretrained={root}/llama", "has no routed experts"),
        ("model.pretrained={root}/granitemoe layout.ep=2", "no preset for granitemoe"),
        ("model.pretrained={root}/deepseek_v4 layout.ep=2", "no preset for deepseek_v4"),
    ],
)
def test_impossible_jobs_are_refused_before_any_rank_starts(tmp_path, words, complaint):
    for family in ("llama", "granitemoe", "deepseek_v4"):
        transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / family)
    with pytest.raises(ValueError, match=complaint):
        job(tmp_path, words.format(root=tmp_path))
