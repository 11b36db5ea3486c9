"""Targets are judged on the right cases, and are not met while a peer is untimed."""

import pytest

from tileweave_bench.harness.results import Result
from tileweave_bench.harness.targets import targets_for

H100 = "NVIDIA H100 80GB HBM3"


def verdicts(case, device, figures):
    rows = [Result(case, name, each) for name, each in figures.items()]
    return {str(target): target.judge(rows) for target in targets_for(case, device, H100)}


@pytest.mark.parametrize(
    ("times", "verdict"),
    [
        ({}, "met"),
        ({"compiled": 12.9}, "missed"),
        ({"sonicmoe": 12.9}, "missed"),
        ({"compiled": 12.9, "liger": None}, "missed"),
        ({"liger": None}, "not shown"),
        ({"tileweave": None}, "not shown"),
    ],
)
def test_a_speed_up_is_against_the_fastest_peer_and_needs_the_named_ones(times, verdict):
    usual = {"tileweave": 10, "tileweave staged": 1, "floor": 1, "grouped_mm": 20}
    times = usual | {"compiled": 13, "liger": 15} | times
    figures = {name: {"step_ms": ms} if ms else {} for name, ms in times.items()}
    found = verdicts("fine-7b skewed", "cuda", figures)
    assert found["1.3 times the speed of the fastest peer"].verdict == verdict


def test_an_upper_bound_is_on_ours_over_theirs():
    figures = {"tileweave": {"step_ms": 3, "kept_bytes_a_token": 104}, "floor": {"step_ms": 2}}
    shifted, classic = (verdicts(f"8192x4096 {f}", "cuda", figures) for f in ("shifted", "classic"))
    assert shifted["at most 1.4 times the floor's time"].verdict == "missed"
    assert classic["at most 1.65 times the floor's time"].value == pytest.approx(1.5)
    assert classic["at most 1.65 times the floor's time"].verdict == "met"
    assert classic["keeps at most 512 bytes a token"].verdict == "met"


@pytest.mark.parametrize(
    ("case", "device", "hardware", "leasts"),
    [
        ("dsv3-ep32 even", "cuda", H100, [1, 0.88, 1]),
        ("dsv3-ep32 even fp8", "cuda", H100, [1.3, 1]),
        ("qwen3-30b even fp8", "cuda", H100, []),
        ("dsv3-ep32 even", "cuda", "NVIDIA A100", []),
        ("dsv3-ep32 even", "cpu", "", []),
        ("cpu skewed", "cpu", "", [1.6, 2, 0.6, 1]),
        ("cpu even on one thread", "cpu", "", [1.4]),
        ("granite-1b-2048 even", "cpu", "", [0.75, 1]),
        ("few-wide even", "cpu", "", [1.3, 1]),
        ("granite-1b-2048 even, packed mxfp4", "cpu", "", [0.85, 3]),
        ("decode-1 even, packed nf4", "cpu", "", [1.5]),
        ("decode-1 even, packed fp8", "cpu", "", []),
        ("dsv3-ep32 even, packed fp8", "cuda", H100, [0.8]),
        ("512x4096 classic", "cpu", "", [6]),
        ("cpu ep=2", "cpu", "", [2, 1.6]),
        ("1024x512 shifted", "cpu", "", [3.5]),
    ],
)
def test_which_targets_a_case_has(case, device, hardware, leasts):
    assert [each.least for each in targets_for(case, device, hardware) if each.least] == leasts
