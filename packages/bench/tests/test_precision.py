"""Peers run in whichever dtype is fastest here, and checks of FP32 are not in TF32."""

import json
import os

import pytest
import torch

from tileweave_bench import doctor, step_jobs
from tileweave_bench.harness import precision
from tileweave_bench.qualify import checks
from tileweave_recipes.cli import main
from tileweave_recipes.machine import widening

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32


@pytest.fixture
def has_bf16(monkeypatch):
    def has_bf16(it_has):
        flags = {**torch.cpu.get_capabilities(), "avx512_bf16": it_has, "amx_bf16": False}
        fake = type("Cpu", (), {"get_capabilities": staticmethod(lambda: flags)})
        monkeypatch.setattr(widening, "torch", type("Torch", (), vars(torch) | {"cpu": fake}))

    return has_bf16


@pytest.mark.parametrize(
    ("it_has", "dtype", "memory_bound", "dtypes"),
    [
        (True, BF16, True, [BF16]),
        (True, FP32, True, [FP32]),
        (False, BF16, False, [BF16, FP32]),
        (False, FP32, False, [FP32]),
        (False, FP32, True, [FP32, BF16]),
    ],
)
def test_the_peers_dtypes(has_bf16, it_has, dtype, memory_bound, dtypes):
    has_bf16(it_has)
    assert [*precision.peer_dtypes(dtype, CPU, memory_bound).values()] == dtypes
    assert precision.training_dtype(CPU) == (BF16 if it_has else FP32)
    assert precision.peer_dtypes(dtype, torch.device("cuda"), memory_bound) == {"": dtype}


@pytest.mark.full
def test_a_speed_up_in_emulated_bf16_is_against_the_fastest_dtype(has_bf16, tmp_path):
    has_bf16(False)
    options = "--shapes 64,128,64,4,2 --routings even --scale 1 --rounds 1 --peers grouped_mm"
    main(
        ["bench", "moe", "--device=cpu", "--dtype=bfloat16", *options.split(), f"--out={tmp_path}"]
    )
    rows = json.loads((tmp_path / "moe.json").read_text())["results"]
    ours, bf16, fp32, *_ = (row["figures"] for row in rows)
    assert [row["contender"] for row in rows[:3]] == [
        "tileweave",
        "grouped_mm",
        "grouped_mm (FP32)",
    ]
    assert fp32["error"] < 1e-5 < bf16["error"]
    assert ours["vs_best_peer"] == min(bf16["step_ms"], fp32["step_ms"]) / ours["step_ms"]


@pytest.mark.full
def test_stock_steps_also_run_in_fp32(has_bf16):
    has_bf16(False)
    jobs = step_jobs.contenders(["train.device=cpu", "model.mhc=none", "train.dtype=bfloat16"])
    in_fp32 = [job.name for job in jobs if job.config.train.dtype == "float32"]
    assert in_fp32 == ["SequentialMLP, alltoall (FP32)", "SequentialMLP, allgather (FP32)"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (doctor.main, "--device=cpu --no-transports"),
        (checks.main, "kernels --device=cpu --problems mhc/5x48/float32/classic"),
    ],
)
def test_checks_turn_off_the_tf32_of_nvidias_containers(monkeypatch, command, words):
    monkeypatch.setattr("tileweave.backends.backend_names", list)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    torch.backends.cuda.matmul.allow_tf32 = True  # What that variable does as torch starts.
    assert command(words.split()) == 0
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE" not in os.environ
