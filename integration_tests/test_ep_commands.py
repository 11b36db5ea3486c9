"""The soak and the expert-parallel benchmark, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "tools/soak.py"
BENCH = ("-m", "tileweave_recipes", "bench", "moe", "--device", "cpu")


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.full
@pytest.mark.parametrize(("steps", "ranks"), [(60, 3), (2000, 2)])
def test_the_soak_finds_no_wrong_value_hang_or_growth(steps, ranks):
    done = run(SOAK, "--steps", steps, "--ranks", ranks)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.startswith(f"{steps} steps on {ranks} ranks")


@pytest.mark.full
def test_the_benchmark_times_every_transport_beside_both_stock_layers(tmp_path):
    options = ("--shapes", "32,64,16,16,8", "--dtype", "float32", "--rounds", 1)
    done = run(*BENCH, "--ep", 2, *options, "--output-dir", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = json.loads((tmp_path / "moe.json").read_text())["results"]
    figures = {row["contender"]: row["figures"] for row in rows}
    for name in ("tileweave", "tileweave collective", "tileweave push", "tileweave pull"):
        assert figures[name].keys() >= {"step_ms", "vs_best_peer"}
    assert figures["megatron"]["error"] + figures["deepspeed"]["error"] < 1e-4
    assert 0.25 < figures["tileweave collective"]["of_bytes_by_route"] < 0.4
    assert re.search(r"collective: sends at most 0.4 .* met", done.stdout)


FAULTY = """
import os, sys
import torch.distributed as dist
from tileweave_bench.moe import ep, ep_layers
from tileweave_recipes.cli import main

def raises_on_one_rank(weights):
    assert dist.get_rank() == 0, "out of order"
    return ep_layers.tileweave_layer(weights, "collective")

def dies_while_timed(weights):
    layer, calls = ep_layers.tileweave_layer(weights, "collective"), iter(range(3))
    def forward(x):
        if next(calls, None) is None and dist.get_rank():
            os._exit(3)
        return layer.forward(x)
    return layer._replace(forward=forward)

def wrong(weights):
    return ep_layers.tileweave_layer(weights._replace(top_k=1), "collective")

ep.STOCK.clear()
ep.STOCK.update({f.__name__: ("torch", f) for f in (raises_on_one_rank, dies_while_timed, wrong)})
if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.full
def test_a_layer_that_fails_on_one_rank_costs_only_its_own_row(tmp_path):
    (script := tmp_path / "faulty.py").write_text(FAULTY)
    options = ("--ep", 2, "--shapes", "8,16,8,4,2", "--dtype", "float32", "--rounds", 1)
    done = run(script, *BENCH[2:], *options, "--output-dir", tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = {
        row["contender"]: row for row in json.loads((tmp_path / "moe.json").read_text())["results"]
    }
    assert rows.pop("raises_on_one_rank")["note"].startswith("failed")
    assert rows.pop("dies_while_timed")["note"].startswith("failed")
    assert rows.pop("wrong")["note"].startswith("wrong")
    assert len(rows) == 5
    assert all(row["figures"] for row in rows.values())


@pytest.mark.full
def test_the_benchmark_refuses_ranks_that_do_not_divide_the_experts():
    done = run(*BENCH, "--ep", 3)
    assert done.returncode == 2
    assert "--ep 3 must divide" in done.stderr
