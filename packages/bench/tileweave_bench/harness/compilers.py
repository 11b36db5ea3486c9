"""Keeps the peers' compilers from giving up unnoticed, and from taking longer than they must."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch._dynamo

from tileweave_bench.harness.comparison import Unavailable


def require_cuda(device: torch.device, package: str) -> None:
    if device.type == "cpu":
        raise Unavailable("needs a CUDA device")
    if not find_spec(package):
        raise Unavailable(f"{package} is not installed")


def require_compiler() -> None:
    """For a peer that `torch.compile` makes fast, and that would run eagerly without a word."""
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1" or torch._dynamo.config.disable:
        raise Unavailable("torch.compile is off; unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE")


@contextmanager
def peer_compilers(device: torch.device) -> Iterator[None]:
    """Inside, `torch.compile` raises where it would fall back to eager code."""
    strict = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, suppress_errors=False)
    with strict, parallel_tuning() if device.type == "cuda" else nullcontext():
        yield


@contextmanager
def parallel_tuning() -> Iterator[None]:
    """Inside, Triton's autotuner compiles its candidates on all cores before it times them.

    It times and picks as it always does. Liger and Megatron try some 200 kernels a shape.
    """
    import triton
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs

    def prune_and_compile(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        configs = prune(tuner, keywords)
        # The tuner meets a candidate's error again, and decides what it means.
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            for config in configs:
                options = {"grid": None} | keywords | config.all_kwargs() | {"warmup": True}
                tuner.fn.run(*tuner.nargs.values(), **options)
        return configs

    Autotuner.prune_configs = prune_and_compile
    try:
        yield
    finally:
        Autotuner.prune_configs = prune
