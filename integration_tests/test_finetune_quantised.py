"""A fine-tune of a quantised model is that of the model as the format's own library expands it."""

import re
from contextlib import closing

import peft
import pytest
import torch
import transformers

from tileweave import Packed
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.compose import load_config
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.trainers.huggingface.weights import Source
from tileweave_recipes.training import loop
from tileweave_testing.chats import save_chats, save_tokenizer
from tileweave_testing.jobs import Session, trace
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.published_models import tiny_published
from tileweave_testing.quantised_checkpoints import (
    FAMILIES,
    SETTINGS,
    edit_config,
    fp8,
    logits,
    read_shards,
    sixteen_bit,
    write_checkpoint,
    write_shards,
)
from tileweave_testing.transformers_cases import token_batch
from tileweave_transformers.packed.stacks import stacks_of

CPU = torch.device("cpu")
FINETUNE = """recipe=finetune train.device=cpu train.tensorboard=false train.steps=2 train.lr=0.02
    train.warmup_steps=0 train.seq_length=40 train.global_batch_size=2 train.validate_every=0"""
LORA = "framework.lora_rank=2 framework.lora_alpha=6"
load = transformers.AutoModelForCausalLM.from_pretrained
full = pytest.mark.full


@pytest.fixture
def root(tmp_path):
    save_tokenizer(tmp_path / "words")
    save_chats(tmp_path / "chats.jsonl", 40)
    return tmp_path


def words_for(root, words):
    data = f"data.tokenizer={root}/words data.path={root}/chats.jsonl data.cache_dir={root}/cache"
    return f"{FINETUNE} model.pretrained={root}/source {data} {words}".split()


def _train(rank, config, folder):
    loop.train(config, folder)


def train(root, words, name="run"):
    config = load_config(words_for(root, words))
    run_ranks(config.layout.num_ranks, _train, config, root / name)
    return read_metrics(root / name)


def _inspect(rank, run):
    with closing(run.load(CPU)) as model:
        stacks = stacks_of(model.engine.module).values()
        return model.logits(token_batch(0)), {isinstance(stack, Packed) for stack in stacks}


def inspect(root):
    """The trained model's logits, and which of its stacks are packed."""
    return run_ranks(1, _inspect, Run.open(root / "run", ["train.device=cpu"]))[0]


def exported(root, kind=transformers.AutoModelForCausalLM):
    export(Run.open(root / "run", [], loads=False), root / "model")
    assert "quantization_config" not in (root / "model/config.json").read_text()
    model, report = kind.from_pretrained(root / "model", output_loading_info=True)
    assert not report["missing_keys"]
    return model


@pytest.mark.parametrize(
    "kind", [kind if kind == "mxfp4" else pytest.param(kind, marks=full) for kind in FAMILIES]
)
def test_a_lora_leaves_the_experts_packed_and_comes_back_merged(root, kind):
    expanded = write_checkpoint(root / "source", kind)
    before = logits(expanded)
    train(root, f"{LORA} framework.lora_layers=q_proj|q_b_proj")
    ours, are_packed = inspect(root)
    assert are_packed == {True}
    merged = exported(root)
    assert merged.dtype == torch.bfloat16
    assert len([*root.glob("model/model-*.safetensors")]) == merged.config.num_hidden_layers + 1

    frozen = {k: v.clone() for k, v in expanded.state_dict().items()}
    adapted = peft.PeftModel.from_pretrained(expanded, root / "model/adapter")
    for model in (adapted, merged):
        assert relative_error(logits(model), ours) < relative_error(before, ours) / 3
    for key, weight in adapted.merge_and_unload().state_dict().items():
        update = (weight - frozen[key]).float()
        assert (merged.state_dict()[key] - weight).float().norm() <= 0.05 * update.norm(), key


@full
@pytest.mark.parametrize(
    "words",
    [
        "train.recompute=true framework.offload_experts=true",
        "layout.dp=2 framework.zero_stage=3",
        "kernels=stock",
    ],
)
def test_steps_are_those_on_the_expanded_model_and_resume_exactly(root, words):
    write_checkpoint(root / "source", "mxfp4").save_pretrained(root / "expanded")
    words = f"{LORA} train.dtype=float32 train.steps=3 checkpoint.every=2 {words}"
    ours = train(root, words)
    stock = f"model.pretrained={root}/expanded kernels=stock framework.offload_experts=false"
    for row, expected in zip(ours, train(root, f"{words} {stock}", "stock"), strict=True):
        for key in ("loss", "grad_norm"):
            assert row[key] == pytest.approx(expected[key], rel=1e-3)
    resume = f"checkpoint.resume={root}/run/checkpoints/step-00000002"
    assert trace(train(root, f"{words} {resume}", "resumed")) == trace(ours[2:])


@pytest.mark.gpu
def test_a_gpu_takes_the_stock_steps_wherever_the_experts_are(root):
    write_checkpoint(root / "source", "mxfp4")
    words = words_for(root, f"{LORA} train.dtype=float32 train.device=cuda")
    jobs = {
        "stock": "kernels=stock",
        "gpu": "kernels=auto",
        "host": "framework.offload_experts=true",
    }
    with Session(root) as session:
        for name, word in jobs.items():
            session.run("train", *words, word, f"hydra.run.dir={name}")
    stock, *others = (read_metrics(root / name) for name in jobs)
    for rows in others:
        for key in ("loss", "grad_norm"):
            assert [row[key] for row in rows] == pytest.approx([r[key] for r in stock], rel=1e-3)


@full
def test_the_commands_on_a_model_that_is_packed_as_it_loads(root):
    # Imported here, since a GPU machine collects this file and may lack it.
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    sixteen_bit("granitemoe").save_pretrained(root / "source")
    words = words_for(root, f"{LORA} model.quantize=nf4 train.dtype=float32 train.steps=1")
    with Session(root) as session:
        assert "weights" in session.run("train", *words, "dry_run=true", "hydra.run.dir=dry")
        session.run("train", *words, "hydra.run.dir=run")
        session.run("train", "train.steps=3", "hydra.run.dir=run")
        refusal = session.run(
            "train", "model.quantize=null", "train.steps=4", "hydra.run.dir=run", code=1
        )
        (root / "text.txt").write_text(text := " ".join(load_words(root)[-6:]))
        scored = session.run("evaluate", "run", "data.path=text.txt")
        continued = session.run("sample", "run", f"--prompt={text}", "--max-tokens=4")
        session.run("export", "run", "model")
    assert "model.quantize was nf4 and is now None" in refusal
    assert len(read_metrics(root / "run")) == 3

    stock = load(root / "source", dtype=torch.float32)
    for stack in stacks_of(stock).values():
        stack.data = dequantize_4bit(*quantize_4bit(stack.data, quant_type="nf4"))
    stock = peft.PeftModel.from_pretrained(stock, root / "model/adapter")
    assert relative_error(logits(load(root / "model")), logits(stock)) < 1e-4
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "model")
    ids = tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
    loss = float(re.search(r"loss +([\d.]+)", scored)[1])
    assert loss == pytest.approx(stock(ids, labels=ids).loss.item(), abs=1e-4)
    ids = stock.generate(input_ids=ids[:, :-1], max_new_tokens=1)[0]
    assert tokenizer.decode(ids, skip_special_tokens=True) in continued


def load_words(root):
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "words")
    return sorted(word for word in tokenizer.get_vocab() if word.isalnum())


@full
@pytest.mark.parametrize("words", ["", LORA])
def test_quantised_prediction_layers_come_back_expanded(root, words):
    write_checkpoint(root / "source", "fp8")
    extra = fp8(key := "model.layers.2.eh_proj.weight", torch.rand(16, 8))
    write_shards(
        root / "source", {k: v.clone() for k, v in read_shards(root / "source").items()} | extra
    )
    train(root, f"train.dtype=float32 {words}")
    ours, are_packed = inspect(root)
    assert are_packed == {bool(words)}
    assert relative_error(logits(exported(root)), ours) < 1e-4
    tensors = read_shards(root / "model")
    assert torch.equal(tensors[key], extra[key].float() * extra[f"{key}_scale_inv"])
    assert not any("scale" in key for key in tensors)


@full
@pytest.mark.parametrize(
    ("name", "words"),
    [("qwen3_5_moe", ""), ("qwen3_5_moe", "framework.text_only=true"), ("llama4", "")],
)
def test_a_multimodal_model_in_nf4_comes_back_whole(root, name, words):
    (source := tiny_published(name)).save_pretrained(root / "source")
    train(root, f"{LORA} model.quantize=nf4 train.dtype=float32 {words}")
    assert relative_error(logits(exported(root, type(source))), inspect(root)[0]) < 1e-4
    before, after = read_shards(root / "source"), read_shards(root / "model")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) != (".experts." in key) for key in before)


def test_a_dry_run_knows_gpt_oss_from_its_config(tmp_path):
    """The published checkpoint's files take 13.76 GB."""
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32}
    transformers.GptOssConfig(**sizes).save_pretrained(tmp_path)
    words = f"{FINETUNE} {LORA} model.pretrained={tmp_path} data.tokenizer=bytes dry_run=true"

    def gigabytes(more=""):
        return estimate(load_config(f"{words} {more}".split())).weight_bytes / 1e9

    assert gigabytes() == pytest.approx(41.8, abs=0.1)
    assert gigabytes("model.quantize=nf4") == pytest.approx(14.35, abs=0.05)
    edit_config(tmp_path, quantization_config=SETTINGS["mxfp4"])
    assert gigabytes() == pytest.approx(13.76, abs=0.05)
    assert gigabytes("layout.dp=2 framework.zero_stage=3") == pytest.approx(11.96, abs=0.05)
    assert gigabytes("train.device=cuda framework.offload_experts=true") < 3.7
    assert gigabytes("kernels=stock") == pytest.approx(41.8, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        (None, f"{LORA} model.quantize=int8", "model.quantize=int8 is unknown"),
        (None, "model.quantize=nf4", "needs a LoRA"),
        (None, "framework.offload_experts=true", "set framework.lora_rank"),
        (None, f"{LORA} framework.offload_experts=true kernels=stock", "use kernels=auto"),
        (SETTINGS["mxfp4"], f"{LORA} model.quantize=nf4", "already quantised, by mxfp4"),
        ({"quant_method": "awq"}, LORA, "source cannot be loaded: .*quant_method='awq'"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_read(root, settings, words, message):
    transformers.GptOssConfig(num_hidden_layers=1).save_pretrained(root / "source")
    edit_config(root / "source", quantization_config=settings)
    with pytest.raises(ValueError, match=message):
        load_config(words_for(root, f"{words} dry_run=true"))


def test_megatron_refuses_nf4_that_the_config_does_not_mention(root):
    write_checkpoint(root / "source", "nf4")
    edit_config(root / "source", quantization_config=None)
    with pytest.raises(ValueError, match="needs framework=deepspeed, as its weights are quantised"):
        Source(load_config([f"model.pretrained={root}/source", "train.device=cpu"]))
