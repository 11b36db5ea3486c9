"""Fingerprints follow what kernels do, and what is compiled ahead is what the items launch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tileweave
import tileweave_kernels
from tileweave_bench.qualify import checks
from tileweave_bench.qualify.fingerprint import source_digest

PYTHON = "def twice(x):\n    return 2 * x\n", "def less(x):\n    return x - 1\n"
CPP = "int twice(int x) {\n  x += 1;\n  x *= 2;\n  return x;\n}\n", "int one() { return 1; }\n"


def digest_of(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return source_digest(folder)


def test_a_source_fingerprint_follows_the_code_and_not_its_place_or_comments(tmp_path):
    plain = {"a.py": "".join(PYTHON), "a.h": "\n".join(CPP)}
    moved = {
        "b.py": '"""About."""\nimport os\n'
        + PYTHON[1].replace(":\n", ':\n    """Doc."""  # Why.\n'),
        "in/c.py": PYTHON[0],
        "b.cpp": f'#include "c.h"\nnamespace t {{\n\n// Why.\n{CPP[1]}\n}}  // namespace t\n',
        "in/c.h": "#pragma once\n" + CPP[0].replace(";\n", ";  /* So. */\n"),
    }
    swapped = plain["a.h"].replace("x += 1;\n  x *= 2;", "x *= 2;\n  x += 1;")
    trees = [plain, moved, plain | {"a.h": swapped}, plain | {"a.py": PYTHON[0]}]
    first, same, *others = (digest_of(tmp_path / str(n), tree) for n, tree in enumerate(trees))
    assert first == same
    assert len({first, *others}) == 3


def python(*words, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    return subprocess.check_output([sys.executable, *words], env=environment, text=True)


@pytest.mark.full
def test_tritons_fingerprint_follows_the_device_code_of_each_block(tmp_path):
    def digests():
        paths = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
        output = python("-m", "tileweave_bench.qualify.triton_ir", "90", PYTHONPATH=paths)
        return json.loads(output)

    before = digests()
    copy = shutil.copytree(Path(tileweave_kernels.__file__).parent, tmp_path / "tileweave_kernels")
    for path in (copy / "triton").rglob("*.py"):
        text = path.read_text().replace("):\n    ", "):\n    # A remark.\n    ")
        if path.parent.name == "mhc":
            text = text.replace("tl.rsqrt(", "tl.sqrt(")
        path.write_text(f"# Lower down.\n\n{text}")
    changed = {block: digest != before[block] for block, digest in digests().items()}
    assert changed == {"moe": False, "fp8": False, "packed": False, "mhc": True}


LAUNCH = """
import sys, torch
from tileweave_bench.qualify.precompile import step_of
from tileweave_testing.null_cuda import null_cuda
with null_cuda() as cuda, cuda.recording() as launches:
    step_of(*sys.argv[1:], torch.device("cpu"))()
print(len(launches))
"""


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a process with no CUDA driver")
@pytest.mark.parametrize(
    "job", ["moe/40,64,32,2,2/bfloat16 megakernel", "mhc/40x64/bfloat16/classic tileweave"]
)
def test_real_launches_find_what_was_compiled_ahead(tmp_path, job):
    ahead = "from tileweave_bench.qualify.precompile import *; precompile(90, *sys.argv[1:])"
    python("-c", ahead, *job.split(), TRITON_CACHE_DIR=str(tmp_path))
    compiled = {*tmp_path.glob("*/*.cubin")}
    assert int(python("-c", LAUNCH, *job.split(), TRITON_CACHE_DIR=str(tmp_path))) >= 5
    assert {*tmp_path.glob("*/*.cubin")} == compiled


@pytest.mark.parametrize(("scales", "finding"), [([1.1, 1.1], "error"), ([1, 1 + 1e-6], "bits")])
def test_the_kernel_check_finds_wrong_and_unsteady_results(monkeypatch, capsys, scales, finding):
    honest, factors = tileweave.mega_moe, iter(scales)
    monkeypatch.setattr(tileweave, "mega_moe", lambda *a, **k: next(factors) * honest(*a, **k))
    problems = ["moe/19,48,24,4,2/float32", "mhc/5x48/float32/classic"]
    assert checks.main(["kernels", "--device=cpu", "--problems", *problems]) == 1
    moe, mhc = capsys.readouterr().out.splitlines()
    assert "FAILED" in moe
    assert finding in moe
    assert ": ok: " in mhc
