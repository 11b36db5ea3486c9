"""`make qualify` rehearses its GPU items at tiny sizes, so that they cannot rot between runs."""

import re
from pathlib import Path

import pytest

from tileweave_bench.qualify import results
from tileweave_bench.qualify.items import ITEMS
from tileweave_testing.jobs import run_command

SCRIPT = ("sh", Path(__file__).parents[1] / "tools/qualify.sh")
NAMES = [item.name for item in ITEMS if item.tiny and "cuda" in item.devices]
FIRST = NAMES[:4]
"""What the first call on a GPU is for."""


@pytest.mark.full
@pytest.mark.parametrize("names", [FIRST, NAMES[4:]])
def test_the_items_pass_and_nothing_is_recorded(tmp_path, monkeypatch, names):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Megatron would compile for minutes.
    before = results.FILE.read_bytes()
    output = run_command(tmp_path, "--rehearse", *names, "--output", tmp_path, program=SCRIPT)
    outcomes = dict(re.findall(r"^  (\S+) +(\w+) at ", output, re.MULTILINE))
    outcomes.pop("gpu-tests-1", None)  # Without a GPU, all its tests are skipped.
    assert outcomes == {name: "passed" for name in names if name != "gpu-tests-1"}
    assert results.FILE.read_bytes() == before
