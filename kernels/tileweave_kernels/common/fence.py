"""Orders a host thread's accesses to memory that other processes share."""

import threading

_lock = threading.Lock()


def fence() -> None:
    """Keeps the accesses before this call ahead of those after it.

    Python has no fence of its own. A release followed by an acquire is one, on ARM as on x86.
    """
    with _lock:
        pass
    with _lock:
        pass
