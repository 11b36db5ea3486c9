"""Short messages between the hosts of a group, with waits that end and name who was missing."""

import os
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tileweave.transports.shared_memory import Address, attach
from tileweave_kernels.common.fence import fence
from tileweave_kernels.common.peer_error import Poll, Wait, name_ranks, peer_error, timed_out

SLOT_BYTES = 2048
_LENGTH = struct.Struct("<I")
_SPIN_SECONDS = 1e-3
_LONGEST_NAP = 5e-3
_CHECK_PEERS_AFTER = 0.05


def pause(waited: float) -> None:
    """Gives up the core, for longer as a wait goes on."""
    if waited < _SPIN_SECONDS and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(min(waited / 32, _LONGEST_NAP))


class Mailbox(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_gather(self, message: bytes, op: str, timeout: float) -> list[bytes]:
        """Every rank's message. Their lengths may differ. It is also a barrier."""
        wait = Wait(self.rank, op, "all ranks here", self.size)
        data = _LENGTH.pack(len(message)) + message
        received = self._round(data[:SLOT_BYTES], wait, timeout)
        ends = [_LENGTH.size + _LENGTH.unpack_from(slot)[0] for slot in received]
        for start in range(SLOT_BYTES, max(ends), SLOT_BYTES):
            more = self._round(data[start : start + SLOT_BYTES], wait, timeout)
            received = [head + tail for head, tail in zip(received, more, strict=True)]
        return [slot[_LENGTH.size : end] for slot, end in zip(received, ends, strict=True)]

    @abstractmethod
    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        """Exchanges one slot."""

    @abstractmethod
    def give_up(self, waited_for: Sequence[int]) -> None:
        """Tells the others not to wait for this rank, and whom it had waited for itself."""


class SharedMailbox(Mailbox):
    """Over shared memory. A rank writes only its own box: two words and two slots used in turn."""

    BYTES = 64 + 2 * SLOT_BYTES
    _ROUNDS, _GAVE_UP = range(2)

    def __init__(self, rank: int, addresses: Sequence[Address]) -> None:
        super().__init__(rank, len(addresses))
        self._addresses = addresses
        self._boxes = [attach(address) for address in addresses]
        self._words = [np.frombuffer(box, np.int64, 2) for box in self._boxes]

    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        number = int(self._words[self.rank][self._ROUNDS]) + 1
        start = self.BYTES - (1 + number % 2) * SLOT_BYTES
        self._boxes[self.rank][start : start + len(data)] = data
        fence()
        self._words[self.rank][self._ROUNDS] = number

        def missing() -> tuple[int, list[int]]:
            late = [rank for rank, words in enumerate(self._words) if words[self._ROUNDS] < number]
            return self.size - len(late), late

        self.wait(missing, wait, timeout)
        return [box[start : start + SLOT_BYTES] for box in self._boxes]

    def wait(self, poll: Poll, wait: Wait, timeout: float) -> None:
        """Polls for an event's count and the ranks that still owe it, until none does."""
        start = time.monotonic()
        while late := poll()[1]:
            waited = time.monotonic() - start
            gone = waited > _CHECK_PEERS_AFTER and self._departures(late)
            if gone or waited > timeout:
                # A rank may have signalled, and then left, since the poll above.
                count, still_late = poll()
                if still_late == late:
                    reason = self._departures(range(self.size)) if gone else timed_out(timeout)
                    raise peer_error(wait, count, late, reason)
            pause(waited)
        fence()

    def give_up(self, waited_for: Sequence[int]) -> None:
        self._words[self.rank][self._GAVE_UP] = 1 + (*waited_for, self.rank)[0]

    def departed(self) -> list[int]:
        """The ranks that have exited or failed, before those that then gave up on them."""
        ranks = [rank for rank in range(self.size) if self._departures([rank])]
        return sorted(ranks, key=lambda rank: self._words[rank][self._GAVE_UP] not in (0, rank + 1))

    def _departures(self, ranks: Sequence[int]) -> str:
        news = []
        for rank in ranks:
            blamed = int(self._words[rank][self._GAVE_UP]) - 1
            if blamed == rank:
                news.append(f"Rank {rank} failed in a call")
            elif blamed >= 0:
                news.append(f"Rank {rank} gave up waiting for {name_ranks([blamed])}")
            elif not self._addresses[rank].is_open():
                news.append(f"Rank {rank} has exited or called close()")
        return ". ".join(news)
