"""Errors that a kernel finds after its launch has returned.

A kernel writes a record straight into pinned host memory, so looking for one costs no transfer and
no synchronisation, and a captured graph can report too.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

RECORD_SIZE = 8
_HOST = torch.device("cpu")


class DeferredError:
    """One kind of error. A kernel stores the details from slot 1 on, then a 1 in slot 0."""

    def __init__(self, describe: Callable[[Sequence[int]], Exception]) -> None:
        self._describe = describe

    def record(self, device: torch.device) -> Tensor:
        """The int64 slots to hand to a kernel on `device`."""
        if device.type == "meta":
            return torch.empty(RECORD_SIZE, dtype=torch.int64, device=device)
        if (self, device) not in records:
            pinned = device.type != "cpu"
            with torch.inference_mode(False):
                slots = torch.zeros(RECORD_SIZE, dtype=torch.int64, device="cpu", pin_memory=pinned)
            records.setdefault((self, device), (slots, slots.numpy().data))
        return records[self, device][0]

    def report(self, *details: int) -> None:
        """From the host."""
        self.record(_HOST)
        for slot, value in reversed([*enumerate((1, *details))]):
            records[self, _HOST][1][slot] = value


records: dict[tuple[DeferredError, torch.device], tuple[Tensor, memoryview]] = {}


def raise_deferred() -> None:
    """Raises, once, an error that a kernel has reported by now."""
    for (kind, _), (_, slots) in list(records.items()):
        if slots[0]:
            slots[0] = 0
            raise kind._describe(slots[1:].tolist())


def check() -> None:
    """Waits for the kernels launched so far, and raises any error that they found."""
    for device in {device for _, device in records if device.type != "cpu"}:
        torch.get_device_module(device).synchronize(device)
    raise_deferred()
