"""The soak and the expert-parallel benchmark, run as a user runs them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "tools/soak.py"
BENCH = ("-m", "tileweave_recipes", "bench", "moe", "--device", "cpu")


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("steps", "ranks"), [(60, 3), pytest.param(2000, 2, marks=pytest.mark.full)]
)
def test_the_soak_finds_no_wrong_value_hang_or_growth(steps, ranks):
    done = run(SOAK, "--steps", steps, "--ranks", ranks)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.startswith(f"{steps} steps on {ranks} ranks")


@pytest.mark.full
def test_the_benchmark_times_every_transport_beside_both_stock_layers(tmp_path):
    options = ("--shapes", "32,32,16,4,2", "--dtype", "float32", "--rounds", 1)
    done = run(*BENCH, "--ep", 2, *options, "--output-dir", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = json.loads((tmp_path / "moe.json").read_text())["results"]
    figures = {row["contender"]: row["figures"] for row in rows}
    for name in ("tileweave", "tileweave collective", "tileweave push", "tileweave pull"):
        assert figures[name].keys() >= {"step_ms", "vs_megatron", "vs_deepspeed"}


def test_the_benchmark_refuses_ranks_that_do_not_divide_the_experts():
    done = run(*BENCH, "--ep", 3)
    assert done.returncode == 2
    assert "--ep 3 must divide" in done.stderr
