"""Keeps two jobs from writing into one folder at the same time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def hold(folder: Path, setting: str) -> Iterator[None]:
    """The system frees the lock when the process ends, so a killed job leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another job is running in {folder}; wait for it, or choose another {setting}"
            ) from None
        except OSError:
            pass  # Some network file systems cannot lock a folder. Their jobs run unguarded.
        yield
    finally:
        os.close(descriptor)
