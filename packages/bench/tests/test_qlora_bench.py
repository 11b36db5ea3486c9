"""`tileweave bench qlora` runs the recipe, checks its loss, and leaves only its report."""

import json

import pytest
import torch

from tileweave_bench import gpt_oss, qlora
from tileweave_bench.harness.targets import targets_for
from tileweave_recipes.cli import main
from tileweave_testing.chats import FAMILIES, save_byte_tokenizer
from tileweave_testing.transformers_cases import tiny_model

pytestmark = pytest.mark.full


def run(folder, *more):
    options = ["--device=cpu", "--tokens=32", f"--output-dir={folder / 'out put'}"]
    status = main(["bench", "qlora", *options, *more])
    assert {path.stem for path in (folder / "out put").iterdir()} == {"qlora"}
    rows = json.loads((folder / "out put/qlora.json").read_text())["results"]
    return status, {row["contender"]: row["figures"] or row["note"] for row in rows}


def test_a_small_gpt_oss(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 256, "head_dim": 8}
    monkeypatch.setattr(gpt_oss, "_SIZES", gpt_oss._SIZES | sizes)
    status, rows = run(tmp_path, "gpt-oss", "--layers=2", "--steps=2")
    assert status == 0
    assert rows["tileweave"]["peak_gb"] > rows["tileweave"]["estimated_gb"] > 0
    assert [each.most for each in targets_for("gpt-oss-20b's shapes on 512 tokens", "cpu", "")] == [
        20
    ]


def test_nf4_has_bitsandbytes_loss_and_other_weights_do_not(tmp_path, monkeypatch):
    model = tiny_model("granitemoe", torch.bfloat16, vocab_size=272, initializer_range=0.3)
    model.save_pretrained(tmp_path / "model")
    save_byte_tokenizer(tmp_path / "model", FAMILIES["glm"])
    words = ("nf4", f"--model={tmp_path / 'model'}")
    status, rows = run(tmp_path, *words)
    assert status == 0
    assert rows["tileweave"]["held_out_loss"] < rows["bitsandbytes"]["held_out_loss"]

    job = qlora._job
    monkeypatch.setattr(qlora, "_job", lambda *a: job(*a[:3], f"{a[3]} model.quantize=null"))
    status, rows = run(tmp_path, *words, "--steps=1")
    assert status == 1
    assert "wrong: relative error" in rows["tileweave"]
