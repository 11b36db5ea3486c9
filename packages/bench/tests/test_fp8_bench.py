"""`tileweave bench fp8` times only results that are right."""

import json

import pytest

from tileweave_bench.moe.fp8 import BF16, PEER
from tileweave_kernels.torch.moe import casts
from tileweave_recipes.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("tileweave_bench.harness.timing._BATCH_MS", 0.0)
    monkeypatch.setattr("tileweave_bench.harness.report._draw", lambda *_: None)

    def run():
        options = "--device cpu --shapes 16,32,16,4,2 --routings even --rounds 1 --output-dir"
        status = main(["bench", "fp8", *options.split(), str(tmp_path)])
        report = json.loads((tmp_path / "fp8.json").read_text())
        return status, {row["contender"]: row for row in report["results"]}

    return run


def test_a_small_run(run):
    status, rows = run()
    ours, bf16 = rows["tileweave"]["figures"], rows[BF16]["figures"]
    assert (status, rows[PEER]["note"]) == (0, "not run: needs a CUDA device")
    assert ours["step_ms"] != bf16["step_ms"]
    assert ours["error"] < 2e-3 < bf16["error"]


def test_weights_that_were_not_cast_are_noticed(run, monkeypatch):
    monkeypatch.setattr(casts, "cast", lambda values, *_: values.float())
    status, rows = run()
    assert status == 1
    assert rows["tileweave"]["note"].startswith("wrong: relative error")
