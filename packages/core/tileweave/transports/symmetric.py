"""Allocates memory that every rank of a group can address."""

import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.transports.agreement import Disagreement
from tileweave.transports.buffers import Memories
from tileweave.transports.session import Session
from tileweave.transports.shared_memory import Address, Segment, attach


def allocate(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> tuple[Memories | None, str | None]:
    """A collective. Returns every rank's `size` zeroed bytes, or else why there are none."""
    if device.type == "cpu":
        return _on_host(session, size, timeout)
    return _on_device(session, group, device, size, timeout)


def allocate_or_raise(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> Memories:
    memories, problem = allocate(session, group, device, size, timeout)
    if memories is None:
        advice = "; raise NPU_SHMEM_SYMMETRIC_SIZE" * (device.type == "npu")
        raise Disagreement(MemoryError(f"cannot grow buffers to {size} bytes: {problem}{advice}"))
    return memories


def _on_host(session: Session, size: int, timeout: float) -> tuple[list[Tensor] | None, str | None]:
    segment, problem = session.attempt(lambda: Segment(size), timeout)
    if segment is None:
        return None, problem
    addresses = [
        Address(*entry) for entry in session.all_gather(segment.address, "set-up", timeout)
    ]
    # Once all ranks are attached, the mappings alone keep the memory.
    return session.attempt(
        lambda: [torch.frombuffer(attach(address), dtype=torch.uint8) for address in addresses],
        timeout,
    )


def _on_device(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> tuple[Memories | None, str | None]:
    import torch.distributed._symmetric_memory as symmetric_memory

    module = torch.get_device_module(device)
    if device.type == "npu":
        # torch no longer records a group by itself, and torch_npu still looks up both of these.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            for each in (dist.distributed_c10d._get_default_group(), group):
                symmetric_memory.enable_symm_mem_for_group(each.group_name)

    def reserve() -> Tensor:
        # `symmetric_memory.empty` has a pool of its own, which keeps all that is outgrown.
        allocator = torch._C._distributed_c10d._SymmetricMemory
        return allocator.empty_strided_p2p((size,), (1,), torch.uint8, device)

    def meet(own: Tensor) -> Memories:
        handle = symmetric_memory.rendezvous(own, group)
        own.zero_()
        module.synchronize(device)
        if device.type == "npu":  # Not every release of torch_npu makes tensors of the peers'.
            return [own if r == session.rank else at for r, at in enumerate(handle.buffer_ptrs)]
        # The peers' views are borrowed: they are mapped for as long as `own` lives.
        return [
            own if rank == session.rank else handle.get_buffer(rank, (size,), torch.uint8)
            for rank in range(session.size)
        ]

    own, problem = session.attempt(reserve, timeout)
    if own is None:
        # torch's cache is not free to the driver. By now peers have unmapped the old windows, too.
        module.empty_cache()
        own, problem = session.attempt(reserve, timeout)
    return (None, problem) if own is None else session.attempt(lambda: meet(own), timeout)
