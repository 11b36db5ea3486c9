"""A kernel has one entry in Triton's cache, whichever kernels a process has met before it."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import torch
from triton.runtime import JITFunction

from tileweave.mhc.compile import precompile_mhc
from tileweave.transports.precompile import rehearse_parallel
from tileweave_kernels.moe_interface import WeightGrads
from tileweave_kernels.triton.moe.precompile import meta_experts, rehearse
from tileweave_kernels.triton.moe.tiling import tiling_for
from tileweave_kernels.triton.offline import compile_only
from tileweave_plan.moe import MoeSpec


def source_keys(order):
    """Runs in a process of its own."""
    spec, keys = MoeSpec(16, 64, 32, 2, 2), {}
    experts = meta_experts(spec, torch.bfloat16)
    weights = (experts, WeightGrads(experts, False))
    parts = {
        "staged": lambda: rehearse(spec, tiling_for(spec, 90), *weights, launch="staged"),
        "megakernel": lambda: rehearse(spec, tiling_for(spec, 90), *weights, launch="megakernel"),
        "push": lambda: rehearse_parallel(spec, 2, "push", *weights),
        "mhc": lambda: precompile_mhc(16, 64, dtype=torch.bfloat16),
    }

    def note(function, *_):
        keys[function.__name__] = function.cache_key

    with patch.object(JITFunction, "_do_compile", note), compile_only(90):
        for name in order:
            parts[name]()
    return keys


def test_keys_follow_neither_the_order_of_launches_nor_the_hash_seed():
    def keys(seed, *order):
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONHASHSEED": str(seed)}
        output = subprocess.check_output([sys.executable, __file__, *order], env=environment)
        return json.loads(output)

    first = keys(1, "staged", "megakernel", "push", "mhc")
    assert len(first) > 20
    assert keys(2, "mhc", "push", "megakernel", "staged") == first


if __name__ == "__main__":
    print(json.dumps(source_keys(sys.argv[1:])))
