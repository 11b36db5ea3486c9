"""Starts ranks on this machine with torch's elastic launcher, or joins ranks that others began."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

import tileweave
from tileweave_recipes.machine import signals
from tileweave_recipes.machine.devices import COMMUNICATION, claim_device

_LOOPBACK = "127.0.0.1"


class RankError(RuntimeError):
    """A rank raised or died. `details` holds its traceback, if it left one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


def launch(
    num_ranks: int,
    device_type: str,
    function: Callable[..., Any],
    *args: Any,
    preload: Sequence[str] = (),
    timeout_seconds: int = 1800,
) -> list[Any]:
    """Returns every rank's `function(device, *args)`, called with the default process group up.

    A stop signal is passed on to the ranks, and raises `Interrupted` once they have all ended.
    CPU ranks fork from one server, which imports the `preload` of the first launch.
    """
    multiprocessing.set_forkserver_preload(
        ["tileweave_recipes.machine._fork_server", __name__, *preload]
    )
    # The launcher logs a failure at length before raising it.
    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        if not (ranks := multiprocessing.active_children()):
            signals.interrupt(number)
        for rank in ranks:
            rank.terminate()

    with tempfile.TemporaryDirectory() as logs, signals.on_stop_signal(forward):
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=num_ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint=f"{_LOOPBACK}:0",
            local_addr=_LOOPBACK,
            max_restarts=0,
            start_method="forkserver" if device_type == "cpu" else "spawn",
            logs_specs=DefaultLogsSpecs(log_dir=logs),
            # It kills ranks 30 s after a signal that it handles, which a large save would outlast.
            signals_to_handle="SIGQUIT",
        )
        try:
            results = elastic_launch(config, _run_rank)(
                dict(os.environ), device_type, timeout_seconds, function, args
            )
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if isinstance(failure.message, dict):
                details = failure.message["extraInfo"]["py_callstack"]
                raise RankError(f"rank {rank}: {failure.message['message']}", details) from None
            if not received:
                cause = failure.signal_name() if failure.exitcode < 0 else failure.exitcode
                raise RankError(f"rank {rank} died ({cause})") from None
    if received:
        raise signals.Interrupted(received[0])
    return [results[rank] for rank in range(num_ranks)]


def _run_rank(
    environment: dict[str, str],
    device_type: str,
    timeout_seconds: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> Any:
    # A forked rank starts with the server's environment, which may date from an earlier launch.
    os.environ.update({**environment, **os.environ})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["WORLD_SIZE"]), 1))
    result = function(join_ranks(device_type, timeout_seconds), *args)
    leave_ranks()
    return result


def join_ranks(device_type: str, timeout_seconds: int) -> torch.device:
    """Joins the process group that torchrun's environment variables describe."""
    threading.Thread(target=_end_with_launcher, args=(os.getppid(),), daemon=True).start()
    os.environ.setdefault("TILEWEAVE_TIMEOUT", str(timeout_seconds))
    device = claim_device(device_type, int(os.environ.get("LOCAL_RANK", "0")))
    # The current device is the rank's own, so torch's guess is right.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    dist.init_process_group(COMMUNICATION[device_type], timeout=timedelta(seconds=timeout_seconds))
    return device


def leave_ranks() -> None:
    # Leaving early would close sockets that slower ranks still read.
    dist.barrier()
    tileweave.close()
    dist.destroy_process_group()


def _end_with_launcher(parent_id: int) -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
    else:
        while os.getppid() == parent_id:
            time.sleep(1)
    os._exit(1)
