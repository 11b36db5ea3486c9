"""`tileweave bench counts`, which needs a process without Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest


def counts(folder, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tileweave_recipes", "bench", "counts", *arguments]
    done = subprocess.run(
        [*command, "--output-dir", folder], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "counted for sm_90, not measured" in done.stdout
    return json.loads((folder / "counts.json").read_text())


@pytest.mark.full
@pytest.mark.parametrize("shape", ["dsv3-ep32", "dsv3-ep8", "qwen3-30b", "fine-7b", "small-batch"])
def test_the_lean_tiles_meet_every_count(tmp_path, shape):
    report = counts(tmp_path, "--shapes", shape, "--mhc")
    verdicts = {each["target"]: each["verdict"] for each in report["targets"]}
    assert {verdicts[target] for target in verdicts if target.startswith("lean")} == {"met"}
    assert verdicts["peak memory no higher than grouped_mm's"] == "met" or shape in (
        "dsv3-ep32",
        "small-batch",
    )


@pytest.mark.full
@pytest.mark.parametrize("shape", ["8192x4096", "4096x7168"])
def test_the_mhc_kernels_traffic_and_spills(tmp_path, shape):
    report = counts(tmp_path, "--shapes", "--mhc", shape)
    figures = [row["figures"] for row in report["results"]]
    assert [each["traffic"] for each in figures] == [39, 32]
    assert not any(each["spilled_bytes"] for each in figures)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["wide", "narrow", "fine", "small", "fp8", "float32"])
def test_the_lean_tiles_spill_in_no_launch_mode(tmp_path, kind):
    ours, lean = counts(tmp_path, "--shapes", "--mhc", "--spills", kind)["results"]
    modes = ["staged", "megakernel", "push", "pull", "spilled_bytes"]
    assert lean["figures"] == dict.fromkeys(modes, 0)
    assert (ours["figures"] == lean["figures"]) == (kind in ("small", "float32"))
