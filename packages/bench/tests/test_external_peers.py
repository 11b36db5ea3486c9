"""Peers in a process of their own, and the register loop, are checked and timed like the rest."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tileweave_bench.moe import external, limit
from tileweave_recipes.cli import main

pytestmark = pytest.mark.full

WORKER = """
import os, runpy, sys
import torch
import torch.nn.functional as F
from multiprocessing.connection import Connection

def build(x, ids, weights, gate_up, down, dy):
    if FAULT == "unfit":
        raise NotImplementedError("it needs another processor")
    if FAULT == "old library":
        raise ImportError("version `CXXABI_1.3.15' not found")
    leaves = [t.clone().requires_grad_() for t in (x, weights, *gate_up.chunk(2, 1), down)]
    calls = []
    def forward():
        calls.append(1)
        if FAULT == "crash" and len(calls) > 3:
            os.abort()
        x, weights, gate, up, down = leaves
        g, u = (torch.einsum("th,tkih->tki", x, w[ids]) for w in (gate, up))
        return [torch.einsum("tki,tkhi,tk->th", F.silu(g) * u, down[ids], weights)]
    def step():
        (y,) = forward()
        *others, last = torch.autograd.grad(y, leaves, dy)
        return [y.detach(), *others, last * (1.01 if FAULT == "wrong" else 1)]
    return {"forward": forward} | ({} if FAULT == "forward only" else {"step": step})

runpy.run_path(REAL)["serve"](build, sys.argv[2], Connection(int(sys.argv[3])))
"""


def run(folder, peer, dtype="float32"):
    options = f"--shapes 40,64,32,4,2 --routings skewed --scale 1 --rounds 1 --peers {peer}"
    words = ["bench", "moe", "--device=cpu", f"--dtype={dtype}", *options.split()]
    assert main([*words, f"--out={folder}"]) == 0
    assert not [each for each in psutil.Process().children() if peer in each.cmdline()]
    return {
        row["contender"]: row for row in json.loads((folder / "moe.json").read_text())["results"]
    }


@pytest.mark.parametrize(
    ("fault", "figures", "note"),
    [
        ("", {"forward_ms", "step_ms"}, ""),
        ("forward only", {"forward_ms"}, ""),
        ("wrong", set(), "wrong: relative error 0.01"),
        ("unfit", set(), "not run: it needs another processor"),
        ("old library", set(), "not run: version `CXXABI_1.3.15' not found"),
        ("crash", set(), "failed: RuntimeError: its process ended with status -6"),
    ],
)
def test_a_peer_in_another_process(tmp_path, monkeypatch, fault, figures, note):
    (worker := tmp_path / "worker.py").write_text(
        f"FAULT, REAL = {fault!r}, {str(external.WORKER)!r}\n{WORKER}"
    )
    monkeypatch.setattr(external, "WORKER", worker)
    monkeypatch.setattr(external, "environment", lambda: Path(sys.prefix))
    monkeypatch.setattr(external, "versions", lambda: {"kt-kernel": "0"})
    rows = run(tmp_path, "kt-kernel")
    peer, ours = rows["kt-kernel"], rows["tileweave"]["figures"]
    assert (peer["figures"].keys() & {"forward_ms", "step_ms"}, peer["note"]) == (figures, note)
    assert ("vs_best_peer" in ours) == (fault == "")


def test_a_peer_that_is_not_installed_names_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rows = run(tmp_path, "zentorch")
    assert "run `tileweave bench peers`" in rows["zentorch"]["note"]
    bound, ours = rows["limit"]["figures"], rows["tileweave"]["figures"]
    assert ours["of_limit"] == bound["step_ms"] / ours["step_ms"]


@pytest.mark.parametrize("peer", external.PEERS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_installed_peer_is_right_or_says_why_it_cannot_run(tmp_path, peer, dtype):
    if peer not in external.versions():
        pytest.skip("run `tileweave bench peers`")
    row = run(tmp_path, peer, dtype)[peer]
    assert "forward_ms" in row["figures"] or row["note"].startswith("not run: it")


@pytest.mark.parametrize(
    ("processor", "instruction", "number"),
    [("znver3", "vfmadd", 12), ("cooperlake", "vdpbf16ps", 24), ("sapphirerapids", "tdpbf16ps", 4)],
)
def test_the_compiler_keeps_every_sum_of_the_register_loop(processor, instruction, number):
    command = ["g++", *limit.FLAGS, f"-march={processor}", "-S", "-o-", limit.SOURCE]
    assert subprocess.check_output(command, text=True).count(instruction) == number
