"""A fine-tune teaches what its data says, and gives the whole model back.

Stock transformers is the oracle, on one conversation at a time.
"""

import json
import re
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tileweave_kernels.reference.accuracy import relative_error
from tileweave_recipes.compose import load_config
from tileweave_recipes.data.batches import WholeCorpus
from tileweave_recipes.planning.estimate import estimate
from tileweave_recipes.reports.metrics import read_metrics
from tileweave_recipes.trained.export import export
from tileweave_recipes.trained.run import Run
from tileweave_recipes.training import loop, losses
from tileweave_testing.chats import (
    FAMILIES,
    record,
    save_byte_tokenizer,
    save_chats,
    save_tokenizer,
)
from tileweave_testing.jobs import Session
from tileweave_testing.megatron_cases import run_ranks
from tileweave_testing.published_models import SOURCES, tiny_published
from tileweave_testing.transformers_cases import tiny_model, token_batch

pytestmark = pytest.mark.full

CPU = torch.device("cpu")
COMMON = """train.device=cpu train.tensorboard=false train.steps=1 train.warmup_steps=0
    train.lr=0.01 train.seq_length=40 train.global_batch_size=2 train.validate_every=0"""
FINETUNE = f"recipe=finetune train.dtype=float32 {COMMON}"
NOT_LANGUAGE_MODELS = ("diffusion_gemma", "openai_privacy_filter")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def _train(rank, config, folder):
    loop.train(config, folder)


def train(root, words, name="run"):
    config = load_config(f"{words} data.cache_dir={root}/cache".split())
    run_ranks(config.layout.num_ranks, _train, config, root / name)
    return config


def fine_tune(root, model, words="", **saving):
    model.save_pretrained(root / "source", **saving)
    save_tokenizer(root / "words")
    words = (
        f"model.pretrained={root}/source data.path={save_chats(root / 'chats.jsonl', 12)} {words}"
    )
    return train(root, f"{FINETUNE} data.tokenizer={root}/words {words}")


def exported(root, kind, name="run"):
    export(Run.open(root / name, [], loads=False), root / f"{name}.hf")
    assert transformers.AutoConfig.from_pretrained(root / f"{name}.hf").architectures == [
        kind.__name__
    ]
    model, report = kind.from_pretrained(root / f"{name}.hf", output_loading_info=True)
    assert not report["missing_keys"]
    return model


def tensors(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def changed(before, after):
    assert after.keys() == before.keys()
    return {
        k for k, v in before.items() if after[k].dtype != v.dtype or not torch.equal(after[k], v)
    }


def logits_of(model, tokens):
    return getattr(model, "thinker", model)(input_ids=tokens, use_cache=False).logits


def loss_one_at_a_time(model, root):
    """Each conversation ends with an answer of three tokens."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(root / "words"), []
    for line in (root / "chats.jsonl").read_text().splitlines():
        ids = tokenizer.apply_chat_template(
            json.loads(line)["messages"], return_tensors="pt"
        ).input_ids
        losses.append(
            torch.nn.functional.cross_entropy(logits_of(model, ids)[0, -4:-1], ids[0, -3:])
        )
    return torch.stack(losses).mean().item()


def _score(rank, run, data):
    with closing(run.load(CPU)) as model:
        return losses.validate(run.config, model, data, CPU).mean, model.logits(token_batch(0) % 16)


def score(root, words="", name="run"):
    """The loss on all conversations, the logits for some tokens, and whether rows were packed."""
    run = Run.open(
        root / name, ["train.device=cpu", f"data.tokenizer={root}/words", *words.split()]
    )
    data = WholeCorpus(run.config)
    is_packed = data.validation(0, 0, CPU)[0].positions is not None
    return *run_ranks(run.config.layout.num_ranks, _score, run, data)[-1], is_packed


@pytest.mark.parametrize("name", [name for name in SOURCES if name not in NOT_LANGUAGE_MODELS])
def test_every_type_trains_and_comes_back_whole(tmp_path, name):
    source = tiny_published(name)
    config = fine_tune(tmp_path, source, "train.weight_decay=0.1")
    assert estimate(config).num_parameters == source.num_parameters()
    model, (loss, logits, _) = exported(tmp_path, type(source)), score(tmp_path)
    assert relative_error(logits_of(model, token_batch(0) % 16), logits) < 1e-3
    assert loss == pytest.approx(loss_one_at_a_time(model, tmp_path), abs=1e-4)

    assert changed(tensors(tmp_path / "source"), tensors(tmp_path / "run.hf"))
    logits_of(source, token_batch(0, length=24) % 16).square().sum().backward()
    for key, weight in source.named_parameters():
        is_same = torch.equal(model.get_parameter(key), weight)
        assert is_same if weight.grad is None else not is_same or weight.ndim < 2, key


@pytest.mark.parametrize("name", NOT_LANGUAGE_MODELS)
def test_a_model_that_predicts_no_next_token_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="does not predict the next token"):
        fine_tune(tmp_path, tiny_published(name))


@pytest.mark.parametrize(
    "words",
    [
        "framework=megatron layout.ep=2",
        "framework=megatron layout.ep=1 layout.tp=2 train.recompute=true",
        "framework=megatron layout.ep=1 layout.pp=2 train.micro_batch_size=1",
        "framework=deepspeed layout.ep=2 train.recompute=true",
        "framework=deepspeed layout.ep=1 layout.tp=2 attention=latent model.qk_norm=true",
    ],
)
def test_a_packed_conversation_has_the_loss_that_it_has_alone(tmp_path, words):
    data = f"data.path={save_chats(tmp_path / 'chats.jsonl', 12)}"
    data += f" data.tokenizer={save_tokenizer(tmp_path / 'words')}"
    train(
        tmp_path, f"{COMMON} {data} model.mhc=none model.init_std=0.1 model.num_kv_heads=2 {words}"
    )
    layout = " ".join(word for word in words.split() if word.startswith("layout"))
    loss, _, is_packed = score(tmp_path, layout)
    export(Run.open(tmp_path / "run", [], loads=False), tmp_path / "model")
    [kind] = transformers.AutoConfig.from_pretrained(tmp_path / "model").architectures
    model = getattr(transformers, kind).from_pretrained(tmp_path / "model")
    assert is_packed
    assert loss == pytest.approx(loss_one_at_a_time(model, tmp_path), abs=1e-4)


@pytest.mark.parametrize("framework", ["megatron", "deepspeed"])
def test_a_model_with_mhc_keeps_packed_conversations_apart(tmp_path, framework):
    data = f"data.path={save_chats(tmp_path / 'chats.jsonl', 12)}"
    data += f" data.tokenizer={save_tokenizer(tmp_path / 'words')}"
    train(tmp_path, f"{COMMON} {data} framework={framework} layout=single model.init_std=0.1")
    (packed, _, is_packed), (alone, _, _) = score(tmp_path), score(tmp_path, "data.pack=false")
    assert is_packed
    assert packed == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize("words", ["", "layout.ep=2", "framework.lora_rank=2", "megatron"])
def test_prediction_layers_come_back(tmp_path, words):
    source = tiny_model("deepseek_v3", n_group=1, topk_group=1, num_nextn_predict_layers=1)
    source.save_pretrained(tmp_path / "source")
    extra = {"model.layers.2.eh_proj.weight": torch.randn(4, 4).bfloat16()}
    before = tensors(tmp_path / "source") | extra
    save_file(before, tmp_path / "source/model.safetensors")
    start = f"{COMMON} layout=single" if words == "megatron" else f"{FINETUNE} {words}"
    train(tmp_path, f"{start} model.pretrained={tmp_path}/source data.tokenizer=bytes")
    if "lora" not in words:
        shutil.rmtree(tmp_path / "source")
    assert exported(tmp_path, type(source)).config.num_nextn_predict_layers == 1
    assert not changed(before, tensors(tmp_path / "run.hf")) & extra.keys()


def test_an_adapter_loads_on_the_published_class_and_belongs_to_its_weights(tmp_path):
    source = tiny_published("qwen3_5_moe")
    fine_tune(
        tmp_path, source, "framework.lora_rank=2 framework.lora_layers=proj", max_shard_size="200KB"
    )
    _, logits, is_packed = score(tmp_path)
    assert not is_packed  # Its linear attention carries a state.
    [adapter] = tmp_path.glob("run/checkpoints/*/deepspeed/huggingface")
    stock = type(source).from_pretrained(tmp_path / "source")
    assert relative_error(logits_of(stock, token_batch(0) % 16), logits) > 1e-2
    for model in (peft.PeftModel.from_pretrained(stock, adapter), exported(tmp_path, type(source))):
        assert relative_error(logits_of(model, token_batch(0) % 16), logits) < 1e-4
    trained = changed(tensors(tmp_path / "source"), tensors(tmp_path / "run.hf"))
    assert all("language_model" in key and "proj" in key for key in trained)

    model.save_pretrained(tmp_path / "source")
    with pytest.raises(ValueError, match="has other weights than this run began with"):
        Run.open(tmp_path / "run", []).verify()


@pytest.mark.parametrize(
    "words",
    [
        "framework.trainable=experts",
        "train.weight_decay=0.5 train.steps=2",
        "train.weight_decay=0.5 train.steps=2 framework.zero_stage=3 layout.dp=2",
    ],
)
def test_what_was_not_trained_keeps_its_bits_in_bfloat16(tmp_path, words):
    tiny_published("deepseek_v4").save_pretrained(tmp_path / "wide")
    source = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "wide", dtype=torch.bfloat16
    )
    fine_tune(tmp_path, source, f"train.dtype=bfloat16 {words}")
    exported(tmp_path, type(source))
    before = tensors(tmp_path / "source")
    trained = changed(before, tensors(tmp_path / "run.hf"))
    assert {tensor.dtype for tensor in before.values()} >= {torch.float32, torch.bfloat16}
    assert any("indexer" in key for key in before)
    assert trained
    assert not [
        key for key in trained if "indexer" in key or ("experts" in words and "experts" not in key)
    ]


@pytest.mark.parametrize(
    "start", [FINETUNE, f"{COMMON} layout=single"], ids=["deepspeed", "megatron"]
)
@pytest.mark.parametrize("part", ["layers.1.self_attn", "layers.1.block_sparse_moe.experts.3"])
def test_a_folder_that_lacks_weights_is_refused(tmp_path, start, part):
    tiny_model("mixtral").save_pretrained(tmp_path / "source")
    kept = {key: tensor for key, tensor in tensors(tmp_path / "source").items() if part not in key}
    save_file(
        {key: tensor.clone() for key, tensor in kept.items()}, tmp_path / "source/model.safetensors"
    )
    with pytest.raises(
        AssertionError, match=r"model\.pretrained=\S+ (has no weights|cannot be loaded)"
    ):
        train(tmp_path, f"{start} model.pretrained={tmp_path}/source data.tokenizer=bytes")


def test_a_lora_on_a_tied_model_saves_only_the_adapter(tmp_path):
    source = tiny_model("granitemoe", tie_word_embeddings=True)
    fine_tune(tmp_path, source, "framework.lora_rank=2")
    [states] = tmp_path.glob("run/checkpoints/*/deepspeed/engine/*model_states.pt")
    assert all("lora_" in key for key in torch.load(states, weights_only=False)["module"])
    with pytest.raises(ValueError, match="lm_head, which shares its weight"):
        fine_tune(tmp_path, source, "framework.lora_rank=2 framework.lora_layers=lm_head")


def test_the_published_size_of_a_hybrid_is_counted(tmp_path):
    config = tiny_published("nemotron_h").config
    config.save_pretrained(tmp_path)
    job = load_config(
        f"{FINETUNE} model.pretrained={tmp_path} data.tokenizer=bytes dry_run=true".split()
    )
    assert (
        estimate(job).num_parameters == transformers.NemotronHForCausalLM(config).num_parameters()
    )


@pytest.mark.parametrize(
    "start", [FINETUNE, f"{COMMON} layout=single"], ids=["deepspeed", "megatron"]
)
def test_a_base_model_is_used_as_transformers_uses_it_and_learns_to_stop(tmp_path, start):
    source = tiny_model("mixtral", vocab_size=272, initializer_range=0.05)
    source.generation_config.update(repetition_penalty=1.3, do_sample=True, top_k=5, top_p=0.9)
    source.save_pretrained(tmp_path / "source")
    save_byte_tokenizer(tmp_path / "chat", FAMILIES["glm"], adds_bos=True)
    (tmp_path / "chats.jsonl").write_text("".join(record(str(n), "Yes.") for n in range(30)))
    (tmp_path / "text.txt").write_text(text := "One.\n\nTwo.")
    words = (
        f"{start} model.pretrained=source data.tokenizer=chat data.path=chats.jsonl train.steps=30"
    )
    with Session(tmp_path) as session:
        session.run("train", *words.split(), "hydra.run.dir=run")
        answer = session.run("sample", "run", "--chat", "--prompt=7")
        continued = session.run("sample", "run", "--prompt=One", "--max-tokens=9")
        drawn = session.run("sample", "run", "--prompt=One", "--max-tokens=9", "--temperature=9")
        scored = session.run("evaluate", "run", "data.path=text.txt")
        session.run("export", "run", "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    torch.manual_seed(0)
    ids = model.generate(**tokenizer("One", return_tensors="pt"), max_new_tokens=9, temperature=9.0)
    assert f"{tokenizer.decode(ids[0], skip_special_tokens=True)}\n\nexit" in drawn
    model.generation_config.do_sample = False
    turn = [{"role": "user", "content": "7"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0, 3:]) == "Yes.<|user|>"
    assert re.search(r"^Yes\.\n\nexit", answer, re.MULTILINE)
    ids = model.generate(**tokenizer("One", return_tensors="pt"), max_new_tokens=9)[0]
    assert f"{tokenizer.decode(ids, skip_special_tokens=True)}\n\nexit" in continued
    ids = tokenizer(f"{text}</s>", return_tensors="pt").input_ids
    loss = float(re.search(r"loss +([\d.]+)", scored)[1])
    assert loss == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_released_fine_tune_resumes_and_gets_its_vision_tower_back(tmp_path, name):
    with tarfile.open(Path(__file__).parent / "formats/runs-v2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    with Session(tmp_path) as session:
        session.run("export", name, "then")
        assert "held-out part" in session.run("evaluate", name)
        output = session.run("train", "train.steps=3", f"hydra.run.dir={name}")
        session.run("export", name, "now")
    assert "chats.jsonl now gives other tokens" in output
    first, second, third = (row["loss"] for row in read_metrics(tmp_path / name))
    assert third < second < first
    for folder in (tmp_path / "then", tmp_path / "now"):
        trained = changed(tensors(tmp_path / "source"), tensors(folder))
        assert trained
        assert not any("visual" in key for key in trained)
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        assert model.generation_config.eos_token_id == [0, 1]


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_conversations_train_alike_under_expert_parallelism(tmp_path, name):
    source, rows = tiny_published(name), []
    for ep in (1, 2):
        (root := tmp_path / str(ep)).mkdir()
        fine_tune(root, source, f"layout.ep={ep} train.steps=2 model.aux_loss_weight=0")
        rows.append([row["loss"] for row in read_metrics(root / "run")])
    assert rows[1] == pytest.approx(rows[0], abs=1e-3)
    loss = score(root, "layout.ep=2")[0]
    assert loss == pytest.approx(loss_one_at_a_time(exported(root, type(source)), root), abs=1e-4)
