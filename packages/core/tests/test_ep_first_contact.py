"""What stands between a group's first call and push on its GPUs, against stand-ins for CUDA."""

import ctypes
import logging
import os
import subprocess
import sys
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import tileweave
from tileweave.moe import group, self_test
from tileweave.transports import choice, gpus, symmetric
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_plan.moe import MoeSpec
from tileweave_testing.ep_cases import SplitCase, skip_kernels
from tileweave_testing.null_cuda import null_cuda
from tileweave_testing.ranks import run_ranks

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="test_ep_gpu.py has the real thing")


def logged():
    records, logger = [], logging.getLogger("tileweave")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: records.append(f"{record.levelname} {record.getMessage()}"))
    return records


def choose_among_gpus(rank):
    session, records = session_for(dist.group.WORLD, CPU, 60), logged()
    symmetric.allocate = lambda *_: ([], None)

    def choose(visible, own, atomics=1, transport="auto"):
        def attribute(answer, kind, source, target):
            assert (kind, {source, target}) == (3, {0, 1}), "the driver refuses a device twice"
            answer._obj.value = atomics
            return 0

        torch.cuda.device_count = lambda: len(visible)
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(
            uuid=visible[getattr(device, "index", device)]
        )
        ctypes.CDLL = lambda _: SimpleNamespace(cuDeviceGetP2PAttribute=attribute)
        session.choices.clear()
        options, device = GroupOptions(None, transport, None, None), torch.device("cuda", own)
        with session.in_step():
            return choice.choose(session, options, None, device, 60, lambda: None)

    assert choose("ab", rank) == "push"
    for arguments, reason in [
        (("ab", rank, 1 - rank), "on rank 1, the link to the GPU of rank 0 has no native atomics"),
        (("ab"[rank], 0), "the GPU of rank 1 is not visible. Show every rank all of its host's"),
        (("ab", 0), "ranks share a GPU"),
    ]:
        assert choose(*arguments) == "collective"
        assert records[-1].startswith("WARNING")
        assert reason in records[-1]
    with pytest.raises(ValueError, match=r"transport='pull' cannot run: .* no native atomics"):
        choose("ab", rank, 0, "pull")
    assert choose("ab", 0, 0, "push") == "push"


def test_push_needs_peers_that_are_visible_and_have_native_atomics():
    run_ranks(2, choose_among_gpus)


def test_the_attribute_is_the_one_that_cudas_header_names():
    driver = pytest.importorskip("cuda.bindings.driver")
    attributes = driver.CUdevice_P2PAttribute
    assert attributes.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED == gpus._NATIVE_ATOMICS


def grow_beside_a_full_cache(rank):
    import torch.distributed._symmetric_memory as symmetric_memory

    session, cached = session_for(dist.group.WORLD, CPU, 60), [rank == 1]

    def allocate(size, stride, dtype, device):
        if cached[0] or size[0] > 1000:
            raise RuntimeError("CUDA driver error: out of memory")
        return torch.empty(size, dtype=dtype)

    torch._C._distributed_c10d._SymmetricMemory = SimpleNamespace(empty_strided_p2p=allocate)
    torch.cuda.empty_cache = lambda: cached.insert(0, False)
    torch.cuda.synchronize = lambda _: None
    symmetric_memory.rendezvous = lambda own, _: SimpleNamespace(get_buffer=lambda *_: own)
    memories, problem = symmetric.allocate(session, dist.group.WORLD, GPU, 1000, 60)
    assert (len(memories), problem) == (2, None)
    assert "out of memory" in symmetric.allocate(session, dist.group.WORLD, GPU, 1001, 60)[1]


def test_memory_in_torchs_cache_is_no_reason_to_run_out():
    run_ranks(2, grow_beside_a_full_cache)


def first_call(rank, fault):
    from tileweave_kernels.triton import launcher
    from tileweave_kernels.triton.moe import launch

    choice._GPUS, records = ("cpu",), logged()
    self_test.SPEC, self_test._NUM_STEPS = MoeSpec(8, 16, 16, 1, 1), 1 + (fault is None)
    self_test._SECONDS = 2 if fault == "lost signal" else 100
    run = launch.TritonMoeExecutable.launch

    def run_badly(executable, tensors, placement, link):
        if link and fault == "no kernel":
            raise RuntimeError("PTX assembly aborted")
        start = launcher.through_triton
        if link and fault == "lost signal":
            skip_kernels("megakernel")
        times = run(executable, tensors, placement, link)
        launcher.through_triton = start
        if link and fault == "wrong result" and "dx" in tensors:
            tensors["dx"] *= 1.1
        return times

    if rank == 1:
        launch.TritonMoeExecutable.launch = run_badly
    case, state = SplitCase([3, 2], hidden=16, width=16), torch.get_rng_state()
    with tileweave.profile() as profile:
        y, leaves = case.start(backend="triton")
    assert sum(profile.expert_load.values()) == (case.whole.ids // 2 == rank).sum()
    assert torch.equal(state, torch.get_rng_state())
    case.check(case.own.finish(y, leaves))
    tileweave.check()
    assert len(session_for(case.group, CPU, 60).buffers) == (fault is None)
    (record,) = (record for record in records if "transport 'auto'" in record)
    return record


@no_gpu
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        pytest.param(None, "INFO transport 'auto' chose 'push'", marks=pytest.mark.full),
        ("wrong result", "self-test (on rank 1, dx is off by 0."),
        pytest.param("lost signal", "The limit of 2 s has passed", marks=pytest.mark.full),
        pytest.param("no kernel", "(on rank 1, PTX assembly aborted)", marks=pytest.mark.full),
    ],
)
def test_a_failed_self_test_sends_all_ranks_to_the_collective_transport(fault, reason):
    for record in run_ranks(2, first_call, fault):
        assert reason in record
        assert record.startswith("WARNING transport 'auto' chose 'collective'") == bool(fault)


def die_while_a_kernel_waits(rank, launch):
    from tileweave_kernels.triton import launcher

    case, start = SplitCase([2, 2], [[0, 3]] * 4, hidden=16, width=16), launcher.through_triton

    def die_at(kernel, *arguments, **options):
        if kernel.__name__ == ("megakernel" if launch == "staged" else "open_forward"):
            os._exit(1)
        start(kernel, *arguments, **options)

    if rank == 1:
        launcher.through_triton = die_at
    began = time.monotonic()
    with pytest.raises(tileweave.PeerError, match="Rank 1 has exited") as caught:
        case.start(backend="triton", transport="push", launch=launch, timeout=200)
    assert time.monotonic() - began < 100, "a death is noticed without waiting for the limit"
    return str(caught.value)


@no_gpu
@pytest.mark.parametrize(
    ("launch", "wait"),
    [
        ("staged", "op 'up_proj', expert any: event 'x_rows[0]' has count 1 of 2"),
        pytest.param("megakernel", "op 'barrier'", marks=pytest.mark.full),
    ],
)
def test_a_kernel_whose_peer_has_died_stops(launch, wait):
    assert wait in run_ranks(2, die_while_a_kernel_waits, launch, may_die=[1])[0]


def watch_the_driver(rank, transport, launch):
    """Notes each launch, module load and torch operator, in order."""
    from triton import knobs

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                events.append(str(func))
            return func(*args, **kwargs)

    group.unwatched = Operators
    os.environ["TILEWEAVE_SPARE_SMS"] = "1"
    case = SplitCase([8, 8], hidden=16, width=16, dtype=torch.bfloat16)
    with null_cuda() as cuda, cuda.recording() as events:
        knobs.runtime.kernel_load_start_hook.add(lambda *_: events.append("load"))
        case.run(backend="triton", transport=transport, launch=launch)
    names = [event if isinstance(event, str) else event.metadata["name"] for event in events]
    openings = [names.index("open_forward"), names.index("open_backward"), len(names)]
    for opening, end in pairwise(openings):
        last = end - names[:end][::-1].index("megakernel")
        assert not [event for event in events[opening:last] if isinstance(event, str)]
    assert "load" in names
    assert ("stage_kernel" in names) == (launch == "staged")
    pairs = zip(names, events, strict=True)
    assert {event.shape[0] for name, event in pairs if name == "megakernel"} == {2 - 1}


@no_gpu
@pytest.mark.full
@pytest.mark.parametrize("options", ["push megakernel", "pull staged"])
def test_nothing_can_block_past_the_barrier_and_multiprocessors_can_be_spared(options):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, __file__, *options.split()], env=environment, check=True)


if __name__ == "__main__":
    run_ranks(2, watch_the_driver, *sys.argv[1:], timeout=900)
