"""`tileweave bench fp8` times only results that are right, and judges the wide shapes on a GPU."""

import json

import pytest
import torch

from tileweave_bench.fp8 import BF16, PEER
from tileweave_bench.moe_problems import SHAPES
from tileweave_bench.targets import fp8_targets
from tileweave_kernels.torch.moe import casts
from tileweave_recipes.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("tileweave_bench.timing._BATCH_MS", 0.0)
    monkeypatch.setattr("tileweave_bench.report._draw", lambda *_: None)

    def run():
        options = "--device cpu --shapes 16,32,16,4,2 --routings even --rounds 1 --output-dir"
        status = main(["bench", "fp8", *options.split(), str(tmp_path)])
        report = json.loads((tmp_path / "fp8.json").read_text())
        return status, {row["contender"]: row for row in report["results"]}

    return run


def test_a_small_run(run):
    status, rows = run()
    ours, bf16 = rows["tileweave"]["figures"], rows[BF16]["figures"]
    assert (status, rows[PEER]["note"]) == (0, "needs a CUDA device")
    assert ours["vs_bf16"] == bf16["step_ms"] / ours["step_ms"]


def test_weights_that_were_not_cast_are_noticed(run, monkeypatch):
    monkeypatch.setattr(casts, "cast", lambda values, *_: values.float())
    status, rows = run()
    assert status == 1
    assert rows["tileweave"]["note"].startswith("wrong: relative error")


def test_targets():
    wide, gpu = SHAPES["dsv3-ep32"], torch.device("cuda")
    assert [t[:2] for t in fp8_targets(wide, gpu, PEER)] == [("vs_bf16", 1.3), ("vs_best_peer", 1)]
    assert not fp8_targets(SHAPES["qwen3-30b"], gpu, PEER) + fp8_targets(
        wide, torch.device("cpu"), PEER
    )
