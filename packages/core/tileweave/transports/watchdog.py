"""Tells this rank's kernels that a rank has gone, which only a host can see."""

import threading
import weakref
from collections.abc import Callable

import torch

from tileweave.transports.mailbox import SharedMailbox

_LOOK_SECONDS = 0.5
_GRACE_SECONDS = 2.0
"""For the others to end a pass that the rank finished before it left."""


class Watchdog:
    def __init__(self, mailbox: SharedMailbox, device: torch.device) -> None:
        with torch.inference_mode(False):
            pinned = device.type == "cuda"
            self.word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        """Zero, or one more than the rank. It is in host memory: to write to the device would take
        a stream or a multiprocessor, which the waiting kernel may hold."""
        self._stopped = threading.Event()
        arguments = (weakref.ref(mailbox), self.word.numpy().data, self._stopped)
        self._thread = threading.Thread(target=_watch, args=arguments, daemon=True)
        self._thread.start()
        weakref.finalize(self, self._stopped.set).atexit = False

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


def _watch(
    mailbox: Callable[[], SharedMailbox | None], word: memoryview, stopped: threading.Event
) -> None:
    def departed() -> list[int]:
        return box.departed() if (box := mailbox()) else []

    while not stopped.wait(_LOOK_SECONDS):
        if ranks := departed():
            stopped.wait(_GRACE_SECONDS)
            word[0] = 1 + ranks[0]
            return
