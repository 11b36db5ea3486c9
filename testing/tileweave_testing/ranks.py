"""Runs a function on several real processes joined by gloo."""

import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import wait
from unittest.mock import patch

import cloudpickle
import torch
import torch.distributed as dist

# Ranks fork from a server that has imported these once and has never run autograd or a thread pool.
PRELOAD = ["tileweave_testing.preload"]


def run_ranks(num_ranks, function, *args, timeout=240, may_die=(), apart=False):
    """Returns `function(rank, *args)` of every rank. Fails if one raises, dies or overruns.

    A rank in `may_die` that dies gives None. Ranks that are started `apart`, as torchrun starts
    them, take seconds longer and have hash seeds of their own.
    """
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    call = cloudpickle.dumps((function, args))
    context = multiprocessing.get_context("spawn" if apart else "forkserver")
    multiprocessing.set_forkserver_preload(PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(num_ranks)]
        processes = [
            context.Process(target=_run_rank, args=(rank, num_ranks, folder, call, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        for rank, (process, (_, sender)) in enumerate(zip(processes, pipes, strict=True)):
            with patch.dict(os.environ, {"PYTHONHASHSEED": str(rank + 1)} if apart else {}):
                process.start()
            sender.close()
        try:
            return _collect([receiver for receiver, _ in pipes], timeout, may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(receivers, timeout, may_die):
    deadline = time.monotonic() + timeout
    results = {}
    while pending := [pipe for rank, pipe in enumerate(receivers) if rank not in results]:
        ready = wait(pending, max(deadline - time.monotonic(), 0))
        assert ready, f"only ranks {sorted(results)} finished within {timeout} s"
        for pipe in ready:
            rank = receivers.index(pipe)
            try:
                failure, payload = pipe.recv()
            except EOFError:
                assert rank in may_die, f"rank {rank} died without a result"
                results[rank] = None
                continue
            assert failure is None, f"rank {rank} failed:\n{failure}"
            results[rank] = torch.load(io.BytesIO(payload), weights_only=False)
    return [results[rank] for rank in range(len(receivers))]


def _run_rank(rank, num_ranks, folder, call, sender):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(num_ranks)
    )
    for name in PRELOAD:
        import_module(name)
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/rendezvous",
            rank=rank,
            world_size=num_ranks,
            timeout=timedelta(seconds=180),
        )
        function, args = cloudpickle.loads(call)
        payload = io.BytesIO()
        torch.save(function(rank, *args), payload)
        sender.send((None, payload.getvalue()))
    except BaseException:
        sender.send((traceback.format_exc(), None))
    # Leaving early would close sockets that slower ranks still read. The parent ends this process.
    multiprocessing.parent_process().join()
