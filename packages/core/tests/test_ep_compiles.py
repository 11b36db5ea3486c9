"""The push and pull kernels compile with no GPU, once for all ranks and token counts."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from tileweave_kernels.common.link import Place
from tileweave_kernels.triton.moe.launch import TritonMoe
from tileweave_kernels.triton.moe.precompile import rehearse
from tileweave_kernels.triton.offline import SHARED_MEMORY, compile_only, describe
from tileweave_kernels.triton.tile_table import tiling_for
from tileweave_plan.moe import Activation, Addition, MoeSpec
from tileweave_testing.moe_cases import meta_stacks


def compile_steps(arch, transport, sizes, launch):
    """Runs in a process of its own. Describes the kernels that each step adds."""
    steps, (*sizes, lora_rank) = [], sizes
    added = [Addition(bool(lora_rank), lora_rank)] * 2
    with compile_only(arch) as kernels:
        for rank, num_tokens in enumerate((256, 512, 1024)):
            shape, known = (
                MoeSpec(num_tokens, *sizes, "bfloat16", Activation(limit=10.0), *added),
                len(kernels),
            )
            stacks = meta_stacks(shape, torch.float32)
            place = Place(rank, 3, num_tokens * shape.top_k, transport)
            rehearse(shape, tiling_for(shape, arch), stacks, launch, place, accumulate=True)
            rows = stacks["w2"][0].T.contiguous()
            TritonMoe().sum_routes(
                rows, rows.new_empty((len(rows), shape.top_k), dtype=torch.int64), None, rows
            )
            steps.append([describe(kernel)._asdict() for kernel in kernels[known:]])
    return steps


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "transport", "sizes", "launch"),
    [
        (90, "push", (7168, 2048, 2, 8, 0), "auto"),
        (90, "pull", (2048, 768, 2, 8, 0), "auto"),
        (90, "push", (1536, 256, 2, 8, 0), "auto"),
        (90, "push", (2048, 768, 128, 2, 0), "auto"),
        (86, "push", (2048, 768, 2, 8, 0), "auto"),
        (90, "push", (2048, 768, 2, 8, 16), "staged"),
        (90, "pull", (2048, 768, 2, 8, 16), "auto"),
    ],
)
def test_kernels_compile_once_and_fit(arch, transport, sizes, launch):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, json.dumps([arch, transport, sizes, launch])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    first, *later = json.loads(done.stdout)
    assert not any(later)
    megakernels = [kernel for kernel in first if kernel["name"] == "megakernel"]
    assert len(megakernels) == 2
    for kernel in megakernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY[arch]
        assert (("wgmma" if arch == 90 else "mma.sync") in kernel["ptx"]) == (launch != "staged")
        assert "ld.volatile.global" in kernel["ptx"]
        assert re.search(r"(atom|red)\.global\.sys\.release", kernel["ptx"])


if __name__ == "__main__":
    print(json.dumps(compile_steps(*json.loads(sys.argv[1]))))
