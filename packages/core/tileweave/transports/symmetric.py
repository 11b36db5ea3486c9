"""Allocates memory that every rank of a group can address."""

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.transports.agreement import Disagreement
from tileweave.transports.session import Session
from tileweave.transports.shared_memory import Address, Segment, attach


def allocate(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> tuple[list[Tensor] | None, str | None]:
    """A collective. Returns every rank's `size` zeroed bytes, or else why there are none."""
    if device.type == "cpu":
        return _on_host(session, size, timeout)
    return _on_cuda(session, group, device, size, timeout)


def allocate_or_raise(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> list[Tensor]:
    memories, problem = allocate(session, group, device, size, timeout)
    if memories is None:
        raise Disagreement(MemoryError(f"cannot grow buffers to {size} bytes: {problem}"))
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


def _on_cuda(
    session: Session, group: dist.ProcessGroup, device: torch.device, size: int, timeout: float
) -> tuple[list[Tensor] | None, str | None]:
    import torch.distributed._symmetric_memory as symmetric_memory

    def reserve() -> Tensor:
        # `symmetric_memory.empty` has a pool of its own, which keeps all that is outgrown.
        allocator = torch._C._distributed_c10d._SymmetricMemory
        return allocator.empty_strided_p2p((size,), (1,), torch.uint8, device)

    def meet(own: Tensor) -> list[Tensor]:
        handle = symmetric_memory.rendezvous(own, group)
        own.zero_()
        torch.cuda.synchronize(device)
        # The peers' views are borrowed: they are mapped for as long as `own` lives.
        return [
            own if rank == session.rank else handle.get_buffer(rank, (size,), torch.uint8)
            for rank in range(session.size)
        ]

    own, problem = session.attempt(reserve, timeout)
    if own is None:
        # torch's cache is not free to the driver. By now peers have unmapped the old windows, too.
        torch.cuda.empty_cache()
        own, problem = session.attempt(reserve, timeout)
    return (None, problem) if own is None else session.attempt(lambda: meet(own), timeout)
