"""`tileweave bench packed` times only results that are right, and generates from cold experts."""

import json

import pytest
import torch

import tileweave
from tileweave_bench.moe import external, packed
from tileweave_bench.moe.packed_problems import make_lora_problem
from tileweave_bench.moe.problems import MoeShape
from tileweave_recipes.cli import main

pytestmark = pytest.mark.full


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("tileweave_bench.harness.timing._BATCH_MS", 0.0)

    def run(options):
        options = f"--device cpu --shapes 40,64,32,4,2 --rounds 1 {options} --output-dir"
        status = main(["bench", "packed", *options.split(), str(tmp_path)])
        rows = json.loads((tmp_path / "packed.json").read_text())["results"]
        return status, {(row["case"].split()[-1], row["contender"]): row for row in rows}

    return run


def test_every_format_runs_beside_bf16(run):
    status, rows = run("--peers")
    assert (status, len(rows)) == (0, 8)
    assert all(row["figures"]["step_ms"] > 0 for row in rows.values())


def test_a_lora_that_is_left_out_is_noticed(run, monkeypatch):
    def without_it(*inputs, lora):
        return tileweave.mega_moe(*inputs, lora=[each._replace(scale=0) for each in lora])

    monkeypatch.setattr(packed, "mega_moe", without_it)
    status, rows = run("--formats nf4")
    assert status == 1
    assert rows["nf4", "tileweave"]["note"].startswith("wrong: relative error")


def test_kt_kernel_is_right_or_says_why_it_cannot_run(run):
    if "kt-kernel" not in external.versions():
        pytest.skip("run `tileweave bench peers`")
    row = run("--formats mxfp4")[1]["mxfp4", "kt-kernel"]
    assert "step_ms" in row["figures"] or row["note"].startswith("not run: its")


def test_a_layers_weights_return_only_after_all_the_others(monkeypatch):
    shape, calls = MoeShape("", 1, 64, 32, 4, 2), []
    problem = make_lora_problem(shape, "even", "nf4", torch.bfloat16, torch.device("cpu"))
    monkeypatch.setattr(packed, "mega_moe", lambda *inputs: calls.append(inputs))
    generate = packed._generating(problem)
    for _ in range(25):
        generate()
    assert len({inputs[4].codes.data_ptr() for inputs in calls[:24]}) == 24
    assert not torch.equal(calls[24][1], calls[0][1])
