"""Starts ranks on this machine, or joins ranks that others began.

Ranks answer through pipes. torch's launcher uses named semaphores, which a killed job leaves in
/dev/shm, and error files, which a full disk loses.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

import tileweave
from tileweave_recipes.machine import signals
from tileweave_recipes.machine.devices import COMMUNICATION, claim_device

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 10  # For the other ranks to close their files once one has failed.
_last_barriers: list[dist.Work] = []
"""gloo's threads run as long as a framework holds their group. If one frees a collective's tensors
while Python exits, the process aborts. A barrier holds the collectives before it, so it is kept."""


class RankError(RuntimeError):
    """A rank raised or died. `details` holds its traceback, if it left one."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class _Failure(NamedTuple):
    """The earliest is the cause, and the others' broken connections follow from it."""

    time: float
    message: str
    details: str = ""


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
    multiprocessing.set_forkserver_preload([f"{__package__}._fork_server", __name__, *preload])
    context: Any = multiprocessing.get_context("forkserver" if device_type == "cpu" else "spawn")
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ}
    environment |= {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(store.port)}
    environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(num_ranks))
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # No rank hosts the store.
    ranks: list[BaseProcess] = []
    answers: list[Connection] = []
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        if len(ranks) < num_ranks:
            signals.interrupt(number)
        for process in ranks:
            process.terminate()

    with signals.on_stop_signal(forward), ExitStack() as stack:
        stack.callback(_end, ranks)
        for rank in range(num_ranks):
            answer, reply = context.Pipe(duplex=False)
            answers.append(stack.enter_context(answer))
            own = environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            work = (reply, own, device_type, timeout_seconds, function, args)
            with reply:
                (process := context.Process(target=_run_rank, args=work)).start()
            ranks.append(process)
        results = _collect(ranks, answers)
    failure = min((result for result in results if isinstance(result, _Failure)), default=None)
    # A rank that is still starting dies of a stop signal.
    if failure and (failure.details or not received):
        raise RankError(failure.message, failure.details)
    if received:
        raise signals.Interrupted(received[0])
    return results


def _collect(ranks: list[BaseProcess], answers: list[Connection]) -> list[Any]:
    """Each rank's result. It stops waiting once one is a `_Failure`."""
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(ranks)) if rank not in results]:
        wait([source for rank in waiting for source in (answers[rank], ranks[rank].sentinel)])
        for rank in waiting:
            if not ranks[rank].is_alive() or answers[rank].poll():
                results[rank] = _receive(rank, ranks[rank], answers[rank])
        if any(isinstance(result, _Failure) for result in results.values()):
            return list(results.values())
    for process in ranks:
        process.join()
    return [_death(rank, p) if p.exitcode else results[rank] for rank, p in enumerate(ranks)]


def _receive(rank: int, process: BaseProcess, answer: Connection) -> Any:
    try:
        return pickle.loads(answer.recv_bytes()) if answer.poll() else _death(rank, process)
    except (EOFError, OSError):
        return _death(rank, process)


def _death(rank: int, process: BaseProcess) -> _Failure:
    process.join()
    code = process.exitcode or 0
    return _Failure(0, f"rank {rank} died ({signal.Signals(-code).name if code < 0 else code})")


def _end(ranks: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in ranks:
        process.terminate()
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _run_rank(
    reply: Connection,
    environment: dict[str, str],
    device_type: str,
    timeout_seconds: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    # A forked rank starts with the server's environment, which may date from an earlier launch.
    os.environ.update(environment)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher passes Ctrl-C on as SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tqdm.set_lock(threading.RLock())  # Its own is a named semaphore.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // int(os.environ["WORLD_SIZE"]), 1))
    try:
        result = function(join_ranks(device_type, timeout_seconds), *args)
        leave_ranks()
        reply.send_bytes(pickle.dumps(result))
    except BaseException as error:  # torch's CheckpointException is not an Exception.
        message = f"rank {environment['RANK']}: {type(error).__name__}: {error}"
        reply.send_bytes(pickle.dumps(_Failure(time.time(), message, traceback.format_exc())))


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
    for group in dist.distributed_c10d._world.pg_map:
        if dist.get_backend(group) == "gloo":
            _last_barriers.append(barrier := dist.barrier(group, async_op=True))
            barrier.wait()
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
