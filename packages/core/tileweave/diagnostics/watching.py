"""What the profiler and the dump have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from tileweave_kernels import observe


@contextmanager
def watching(observer: observe.Observer) -> Iterator[None]:
    observe.observers.append(observer)
    try:
        yield
    finally:
        observe.observers.remove(observer)


def global_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
