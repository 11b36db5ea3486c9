"""Times contenders in turn, so that all of them meet the same clocks and the same neighbours."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Work = Callable[[], object]


class SelfTimed(NamedTuple):
    """Work that runs in another process, which says how many ms each of so many calls took."""

    batch_ms: Callable[[int], float]


_BATCH_MS = 20.0
_SLOW_MS = 1000.0
_SPIN_SECONDS = 0.02
"""For about this long after their work, our OpenMP threads keep their cores busy."""
_COUNT_ON_ALL_THREADS = "FLAGS_caffe2_report_cpu_memory_usage"


def median_ms(
    contenders: Mapping[str, Work | SelfTimed],
    device: torch.device,
    rounds: int = 9,
    prepare: Callable[[str], object] = lambda name: None,
    agree: Callable[[float], float] = float,
    warm: bool = True,
) -> dict[str, float]:
    """Each contender's median time a call, after warm-up.

    A sample is a batch of calls made back to back, as in training, that lasts about 20 ms. A call
    of over a second gets a third of the rounds, and at least three. `prepare` comes before each
    sample, untimed. `agree` turns a rank's time into one that all ranks share, so that they make
    the same calls. With `warm`, a CPU's samples of shorter calls follow an untimed one: a virtual
    machine may have taken back the memory that a contender freed in its last turn.
    """
    warmed: set[str] = set()

    def sample(name: str, num_calls: int) -> float:
        prepare(name)
        if name in warmed:
            _batch_ms(contenders[name], 1, device)
        return agree(_batch_ms(contenders[name], num_calls, device))

    batches = dict.fromkeys(contenders, 1)
    for name in contenders:
        if sample(name, 1) < _SLOW_MS:
            batches[name] = max(1, round(_BATCH_MS / sample(name, 2)))
            if warm and device.type == "cpu":
                warmed.add(name)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            if turn < max(3, rounds // 3) or min(samples[name]) < _SLOW_MS:
                samples[name].append(sample(name, batches[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _batch_ms(work: Work | SelfTimed, num_calls: int, device: torch.device) -> float:
    if isinstance(work, SelfTimed):
        time.sleep(_SPIN_SECONDS)
        return work.batch_ms(num_calls)
    if device.type not in ("cuda", "npu"):
        began = time.perf_counter()
        for _ in range(num_calls):
            work()
        return (time.perf_counter() - began) * 1e3 / num_calls
    start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
    work()  # Keeps the device busy while the host starts on the batch.
    start.record()
    for _ in range(num_calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / num_calls


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most tensor memory that one call holds at once, beyond what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    # Without it, the profiler's totals miss what other threads free, as gloo's do now and then.
    counts_all = ctypes.c_bool.in_dll(ctypes.CDLL("libc10.so"), _COUNT_ON_ALL_THREADS)
    counts_all.value = True
    try:
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            work()
    finally:
        counts_all.value = False
    events, changes = list(profile.profiler.kineto_results.experimental_event_tree()), []
    while events:
        events += (event := events.pop()).children
        if event.name == "[memory]":
            change = event.extra_fields
            changes.append((event.start_time_ns, change.total_allocated, change.alloc_size))
    _, total, size = min(changes, default=(0, 0, 0))
    return max([total - size, *(held for _, held, _ in changes)]) - (total - size)


def saved_bytes(forward: Work, own: list[torch.Tensor]) -> int:
    """What autograd keeps from `forward` for the backward, apart from the tensors in `own`."""
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()  # A saved result would otherwise hold its own graph for ever.

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    excluded = {tensor.untyped_storage().data_ptr() for tensor in own}
    return sum(size for address, size in storages.items() if address not in excluded)
