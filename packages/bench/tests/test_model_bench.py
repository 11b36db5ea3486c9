"""`tileweave bench model` times one set of weights on both experts implementations."""

import json

import pytest
import torch

import tileweave
from tileweave_bench import model
from tileweave_recipes.cli import main
from tileweave_testing.transformers_cases import tiny_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tileweave_bench.harness.report._draw", lambda *_: None)
    tiny_model("granitemoe").save_pretrained(tmp_path)
    return tmp_path


def run(folder, *more):
    options = "--device cpu --dtype float32 --tokens 8 --new-tokens 2 --rounds 1"
    status = main(
        ["bench", "model", f"--model={folder}", f"--output-dir={folder}", *options.split(), *more]
    )
    return status, json.loads((folder / "model.json").read_text())["results"]


def test_a_small_run(folder):
    status, rows = run(folder)
    assert status == 0
    assert [row["case"] for row in rows[::2]] == ["generating 2 tokens", "fine-tuning on 8 tokens"]
    for ours, stock in zip(rows[::2], rows[1::2], strict=True):
        assert (
            ours["figures"]["vs_best_peer"]
            == stock["figures"]["step_ms"] / ours["figures"]["step_ms"]
        )


def test_only_our_model_runs_on_tileweave_and_a_wrong_loss_is_not_timed(folder, monkeypatch):
    monkeypatch.setattr(tileweave, "mega_moe", lambda x, *_, **__: x)
    status, rows = run(folder)
    assert status == 1
    assert [row["contender"] for row in rows if row["figures"]] == ["transformers"] * 2


def test_lora_is_timed_beside_peft_and_its_factors_count(folder, monkeypatch):
    status, rows = run(folder, "--lora-rank=2")
    ours, stock = (row["figures"] for row in rows)
    assert status == 0
    assert 0 < ours["peak_mib"] < stock["peak_mib"]
    right = tileweave.mega_moe
    monkeypatch.setattr(tileweave, "mega_moe", lambda *a, lora, **k: right(*a, **k))
    assert run(folder, "--lora-rank=2")[0] == 1


def test_the_models_share_their_weights(folder):
    ours, stock = model._load(str(folder), torch.float32, torch.device("cpu")).values()
    assert [*map(id, ours.parameters())] == [*map(id, stock.parameters())]


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "model", f"--model={tmp_path}"])
    assert f"--model {tmp_path} cannot be used" in capsys.readouterr().err
