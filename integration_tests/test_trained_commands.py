"""`tileweave evaluate`, `sample` and `export`, from the command line."""

import re

import pytest
import torch
import transformers

from tileweave_recipes.reports.metrics import read_metrics
from tileweave_testing.chats import save_chats, save_tokenizer
from tileweave_testing.jobs import TOY, Session, run_command
from tileweave_testing.trained_runs import DEEPSPEED, MEGATRON, SMALL, exported, train

pytestmark = pytest.mark.usefixtures("own_cache")


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


def figure(output, name):
    return float(re.search(f"{name} +([\\d.]+)", output)[1])


@pytest.mark.full
@pytest.mark.parametrize("framework", [DEEPSPEED, MEGATRON])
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
