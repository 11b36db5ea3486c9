"""`tileweave bench model` times one set of weights on both experts implementations."""

import json

import pytest

import tileweave
from tileweave_bench import model
from tileweave_recipes.cli import main
from tileweave_testing.transformers_cases import tiny_model

pytestmark = pytest.mark.full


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
    status, rows = run(folder, "--layers=1")
    assert status == 0
    cases = {row["case"]: {} for row in rows}
    for row in rows:
        cases[row["case"]][row["contender"]] = row["figures"]
    assert [*cases] == ["generating 2 tokens", "fine-tuning 1 of 2 layers on 8 tokens"]
    assert cases["generating 2 tokens"]["transformers, eager"]
    for figures in cases.values():
        ours, fastest = figures.pop("tileweave"), min(each["step_ms"] for each in figures.values())
        assert ours["vs_best_peer"] == fastest / ours["step_ms"]


def test_only_our_model_runs_on_tileweave_and_a_wrong_loss_is_not_timed(folder, monkeypatch):
    monkeypatch.setattr(tileweave, "mega_moe", lambda x, *_, **__: x)
    status, rows = run(folder)
    assert status == 1
    assert [row["contender"] for row in rows if not row["figures"]] == ["tileweave"] * 2


def test_a_model_that_would_not_fit_loses_layers_and_says_so(folder, monkeypatch):
    monkeypatch.setattr(model, "total_memory", lambda _: 1000)
    (folder / "model.safetensors").unlink()
    status, rows = run(folder, "--only=fine-tuning", "--random-weights")
    assert (status, rows[0]["case"]) == (0, "fine-tuning 1 of 2 layers on 8 tokens")


def test_lora_is_timed_beside_peft_and_its_factors_count(folder, monkeypatch):
    status, rows = run(folder, "--lora-rank=2")
    ours, stock = (row["figures"] for row in rows)
    assert status == 0
    assert 0 < ours["peak_mib"] < stock["peak_mib"]
    right = tileweave.mega_moe
    monkeypatch.setattr(tileweave, "mega_moe", lambda *a, lora, **k: right(*a, **k))
    assert run(folder, "--lora-rank=2")[0] == 1


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "model", f"--model={tmp_path}"])
    assert f"--model {tmp_path} cannot be used" in capsys.readouterr().err
