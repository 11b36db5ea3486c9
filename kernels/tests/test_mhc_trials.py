"""How the tile sweep chooses for mHC."""

import runpy
from math import inf, isfinite
from pathlib import Path

import pytest

from tileweave_kernels.triton.mhc import launch
from tileweave_kernels.triton.moe.tiling import Table, mhc_lean
from tileweave_testing.accuracy import DEVICE

TRIALS = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "mhc_trials.py"))


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        ({2048: 9, 4096: 11, 7168: 9}, {2048: 9, 4096: 9, 7168: 9}, (2048, 7168, 0)),
        ({2048: 10}, {2048: 9, 4096: inf}, (0, 2048, 1)),
    ],
)
def test_a_pass_is_lean_until_it_first_loses(monkeypatch, forward, backward, expected):
    def step_ms(tables, shape, device):
        ms = {"64": 11, "128": 10, "plain": 10}
        ms |= {
            "mhc_lean_forward": forward.get(shape[1]),
            "mhc_lean_backward": backward.get(shape[1]),
        }
        return {name: ms[name] for name in tables}

    monkeypatch.setitem(TRIALS["fastest_choices"].__globals__, "step_ms", step_ms)
    assert TRIALS["fastest_choices"](DEVICE) == (Table({}, 128, *expected[:2]), expected[2])


@pytest.mark.full
def test_a_wrong_candidate_gets_no_time(monkeypatch):
    run = launch._run

    def spoiled(plan, options, inputs, others):
        run(plan, options, inputs, others)
        if (plan.target, plan.direction) == ("sm90_lean", "forward"):
            others[-1].mul_(1.1)

    monkeypatch.setattr(launch, "_run", spoiled)
    tables = {"right": Table({}, mhc_lean_backward=128), "wrong": Table({}, mhc_lean_forward=128)}
    ms = TRIALS["step_ms"](tables, (48, 128), DEVICE, rounds=1)
    assert (isfinite(ms["right"]), ms["wrong"]) == (True, inf)
    assert mhc_lean(90, "backward") == 0
