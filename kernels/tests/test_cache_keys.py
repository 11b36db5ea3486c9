"""A kernel has one entry in Triton's cache, whichever kernels a process has met before it."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from triton.runtime import JITFunction

from tileweave.mhc.precompile import precompile_mhc
from tileweave_kernels.common.link import Place
from tileweave_kernels.triton.moe.precompile import rehearse
from tileweave_kernels.triton.offline import compile_only
from tileweave_kernels.triton.tile_table import tiling_for
from tileweave_plan.moe import MoeSpec
from tileweave_testing.mhc_cases import mhc_case
from tileweave_testing.moe_cases import meta_stacks, moe_case
from tileweave_testing.null_cuda import null_cuda


def rehearsals():
    spec = MoeSpec(16, 64, 32, 2, 2)
    stacks = meta_stacks(spec, torch.bfloat16)
    return {
        "staged": lambda: rehearse(spec, tiling_for(spec, 90), stacks, launch="staged"),
        "megakernel": lambda: rehearse(spec, tiling_for(spec, 90), stacks, launch="megakernel"),
        "push": lambda: rehearse(spec, tiling_for(spec, 90), stacks, place=Place(0, 2, 9, "push")),
        "mhc": lambda: precompile_mhc(16, 64, dtype=torch.bfloat16, shifted=True),
    }


def source_keys(*order):
    keys = {}

    def note(function, *_):
        keys.setdefault(function.__name__, {})[len(function.params)] = function.cache_key

    with patch.object(JITFunction, "_do_compile", note):
        compile_ahead(*order)
    return keys


def compile_ahead(*order):
    with compile_only(90):
        for name in order:
            rehearsals()[name]()


def run_steps():
    with null_cuda() as cuda, cuda.recording() as launches:
        mhc_case(100, shifted=True, dtype=torch.bfloat16).run(backend="triton")
        moe_case(100, experts=2, dtype=torch.bfloat16).run(backend="triton", launch="staged")
    return len(launches)


def in_subprocess(function, *arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    command = [sys.executable, __file__, function.__name__, *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.full
def test_keys_follow_neither_the_order_of_launches_nor_the_hash_seed():
    order = ["staged", "megakernel", "push", "mhc"]
    keys = in_subprocess(source_keys, *order, PYTHONHASHSEED="1")
    assert {"stage_kernel", "megakernel", "open_forward", "streams_kernel"} < keys.keys()
    assert in_subprocess(source_keys, *order[::-1], PYTHONHASHSEED="2") == keys


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a process with no CUDA driver")
def test_real_launches_find_what_was_compiled_ahead(tmp_path):
    in_subprocess(compile_ahead, "staged", "mhc", TRITON_CACHE_DIR=str(tmp_path))
    compiled = {*tmp_path.glob("*/*.cubin")}
    assert in_subprocess(run_steps, TRITON_CACHE_DIR=str(tmp_path)) > 20
    assert {*tmp_path.glob("*/*.cubin")} == compiled


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
