"""Makes a read of uninitialised memory show in the results."""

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
