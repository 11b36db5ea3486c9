"""Runs a function on each rank of a config's layout, whoever starts them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tileweave import PeerError
from tileweave_recipes.config import Config
from tileweave_recipes.machine import launch, widening
from tileweave_recipes.trainers import load_framework


def run[T](
    config: Config, function: Callable[..., T], *args: Any, preload: Sequence[str] = ()
) -> T:
    """`function(device, config, *args)` of the first rank, or under torchrun of this one."""
    device_type, timeout = config.train.device, config.train.timeout_seconds
    with ExitStack() as stack:
        # Frameworks wrap small functions in torch.compile. On a CPU it takes a minute to warm up,
        # and torch_npu alone gives it no compiler.
        if device_type != "cuda" and "TORCHDYNAMO_DISABLE" not in os.environ:
            os.environ["TORCHDYNAMO_DISABLE"] = "1"
            stack.callback(os.environ.pop, "TORCHDYNAMO_DISABLE")
        if already_started():
            with _explain_lost_peer():
                result = _on_rank(launch.join_ranks(device_type, timeout), function, config, *args)
                launch.leave_ranks()
            return result
        modules = [function.__module__, *preload, *load_framework(config.framework.name).preload]
        where = (config.layout.num_ranks, device_type)
        return launch.launch(
            *where, _on_rank, function, config, *args, preload=modules, timeout_seconds=timeout
        )[0]


def _on_rank[T](device: torch.device, function: Callable[..., T], config: Config, *args: Any) -> T:
    if widening.is_emulated(dtype := getattr(torch, config.train.dtype), device):
        widening.widen_matmuls(dtype)
    return function(device, config, *args)


@contextmanager
def _explain_lost_peer() -> Iterator[None]:
    """A framework's collective fails with a line of gloo's source, and no cause."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, PeerError) or "gloo/transport" not in str(error):
            raise
        raise RuntimeError(
            f"rank {os.environ['RANK']} lost contact with another, which has died or stalled, or "
            f"the network is down: {error}"
        ) from error


def is_first() -> bool:
    return not already_started() or os.environ["RANK"] == "0"


def already_started() -> int | None:
    """The size of the torchrun or Slurm job that this process is one rank of."""
    if executor := os.environ.get("SUBMITIT_EXECUTOR"):
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            environment = submitit.helpers.TorchDistributedEnvironment()
            if executor == "local":
                environment.master_addr = "127.0.0.1"
            environment.export(set_cuda_visible_devices=False, overwrite=True)
    # Cluster operators set RANK and WORLD_SIZE for whole nodes too, but not LOCAL_RANK.
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else None
