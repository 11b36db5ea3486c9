"""Fills Triton's cache for one contender on one problem, with no use of the GPU.

Run as `python -m tileweave_bench.qualify.precompile ARCH PROBLEM CONTENDER`. It takes the
benchmark's own step on meta tensors, with launches that only compile.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.runtime import Autotuner

import tileweave
from tileweave.backends import load_backend
from tileweave_bench.harness.compilers import parallel_tuning
from tileweave_bench.harness.timing import Work
from tileweave_bench.mhc import peers as mhc_peers
from tileweave_bench.mhc.problems import MhcCheck
from tileweave_bench.moe import peers as moe_peers
from tileweave_bench.moe.problems import MoeProblem
from tileweave_bench.qualify import problems
from tileweave_kernels.triton.offline import compile_only


class _AnyCount(TorchFunctionMode):
    """Liger reads the size of its grid back, and a meta tensor has no value."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return 17 if function is Tensor.item else function(*args, **kwargs or {})


def step_of(name: str, contender: str, device: torch.device) -> Work:
    problem = problems.make(name, device)
    if isinstance(problem, MoeProblem):
        ours = partial(tileweave.mega_moe, backend="triton", launch=contender)
        moe = moe_peers.PEERS[contender][0]() if contender in moe_peers.PEERS else ours
        return moe_peers.step_of(moe, problem)
    build = mhc_peers.PEERS.get(contender, partial(mhc_peers.tileweave, backend="triton"))
    return MhcCheck(problem).step(build(problem))


def precompile(arch: int, name: str, contender: str) -> list[CompiledKernel]:
    """Leaves the process fit for nothing else."""
    vars(load_backend("triton"))["unavailable"] = lambda device: None
    Autotuner._bench = lambda *_, **__: [0.0]
    eager = torch.compiler.set_stance("force_eager")
    with compile_only(arch) as kernels, parallel_tuning(), eager, _AnyCount():
        step_of(name, contender, torch.device("meta"))()
    return [kernel for kernel in kernels if isinstance(kernel, CompiledKernel)]


if __name__ == "__main__":
    for _kernel in precompile(int(sys.argv[1]), *sys.argv[2:]):
        CudaLauncher(_kernel.src, _kernel.metadata)  # Builds and caches its host side too.
