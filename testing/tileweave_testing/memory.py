"""Memory that is uninitialised, or freed for a while."""

from contextlib import contextmanager

import torch


@contextmanager
def empty_is_nan():
    """In deterministic mode, torch fills new floats with NaN and integers with their maximum."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@contextmanager
def storage_freed(*tensors):
    """As FSDP and Megatron's recompute do between the two passes."""
    values = [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    yield
    for tensor, kept in zip(tensors, values, strict=True):
        tensor.untyped_storage().resize_(kept.nbytes)
        tensor.data.copy_(kept)
