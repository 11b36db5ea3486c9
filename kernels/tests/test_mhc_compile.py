"""The mHC kernels compile for each GPU generation, once for all token counts. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

from tileweave.mhc.precompile import precompile_mhc
from tileweave_kernels.triton.offline import SHARED_MEMORY, compile_only, describe

PRODUCTS = ("streams_kernel", "parameter_grad_kernel", "streams_grad_kernel")


def compile_chains(arch, hidden_size, num_streams, dtype, shifted):
    """Runs in a process of its own. Describes the kernels that each token count adds."""
    added = []
    with compile_only(arch) as kernels:
        for tokens in (1000, 1, 16, 17, 4097):
            known = len(kernels)
            precompile_mhc(
                tokens, hidden_size, num_streams, dtype=getattr(torch, dtype), shifted=shifted
            )
            added.append([describe(kernel)._asdict() for kernel in kernels[known:]])
    return added


def refills_during_a_product(ptx):
    """Whether a load into shared memory starts while the last `wgmma` may still be reading it."""
    steps = re.findall(r"wgmma\.mma_async|wgmma\.wait_group\S* 0|cp\.async\.c[ag]", ptx)
    return any("mma_async" in step and "cp." in after for step, after in pairwise(steps))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("arch", "hidden_size", "num_streams", "dtype", "shifted", "instruction"),
    [
        (90, 4096, 4, "bfloat16", False, "mma"),
        full(90, 7168, 4, "bfloat16", True, "mma"),
        full(90, 16384, 2, "float16", False, "mma"),
        full(90, 1001, 2, "float32", True, "fma.rn.f32"),
        full(86, 4096, 4, "bfloat16", True, "mma.sync"),
        full(100, 4096, 4, "bfloat16", True, "mma"),
    ],
)
def test_a_chain_compiles_once(arch, hidden_size, num_streams, dtype, shifted, instruction):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        __file__,
        json.dumps([arch, hidden_size, num_streams, dtype, shifted]),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels, *later = json.loads(done.stdout)
    assert not any(later)
    assert max(kernel["shared_bytes"] for kernel in kernels) <= SHARED_MEMORY[arch]
    assert {kernel["name"] for kernel in kernels if instruction in kernel["ptx"]} >= {*PRODUCTS}
    if arch == 90:
        assert not [kernel["name"] for kernel in kernels if kernel["spilled_bytes"]]
    for kernel in kernels:
        if kernel["name"] == "parameter_grad_kernel":
            assert not refills_during_a_product(kernel["ptx"])


def test_precompiling_never_launches():
    with pytest.raises(ValueError, match="the tensors are on meta"):
        precompile_mhc(8, 16, dtype=torch.float32)


if __name__ == "__main__":
    print(json.dumps(compile_chains(*json.loads(sys.argv[1]))))
