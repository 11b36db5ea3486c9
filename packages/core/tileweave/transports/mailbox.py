"""Short messages between the hosts of a group, with waits that end and name who was missing."""

import os
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from tileweave.transports.shared_memory import Address, attach
from tileweave_kernels.fence import fence
from tileweave_kernels.peer_error import Poll, Wait, name_ranks, peer_error, timed_out

_SLOT_BYTES = 2048
_LENGTH = struct.Struct("<I")
_SPIN_SECONDS = 1e-3
_LONGEST_NAP = 5e-3
_CHECK_PEERS_AFTER = 0.05
_ROLL_CALL_SECONDS = 1.0


def pause(waited: float) -> None:
    """Gives up the core, for longer as a wait goes on."""
    if waited < _SPIN_SECONDS and hasattr(os, "sched_yield"):
        os.sched_yield()
    else:
        time.sleep(min(waited / 32, _LONGEST_NAP))


def _completes_blocking(work: dist.Work, seconds: float) -> bool:
    """Gloo's threads need the core, and its work survives a wait that runs out."""
    try:
        return work.wait(timedelta(seconds=max(seconds, 1e-3)))
    except RuntimeError:
        return work.is_completed() and work.wait()


def _completes_polling(work: dist.Work, seconds: float) -> bool:
    start = time.monotonic()
    while not work.is_completed():
        if (waited := time.monotonic() - start) > seconds:
            return False
        pause(waited)
    return work.wait()


class Mailbox(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_gather(self, message: bytes, op: str, timeout: float) -> list[bytes]:
        """Every rank's message. Their lengths may differ. It is also a barrier."""
        wait = Wait(self.rank, op, "all ranks here", self.size)
        data = _LENGTH.pack(len(message)) + message
        received = self._round(data[:_SLOT_BYTES], wait, timeout)
        ends = [_LENGTH.size + _LENGTH.unpack_from(slot)[0] for slot in received]
        for start in range(_SLOT_BYTES, max(ends), _SLOT_BYTES):
            more = self._round(data[start : start + _SLOT_BYTES], wait, timeout)
            received = [head + tail for head, tail in zip(received, more, strict=True)]
        return [slot[_LENGTH.size : end] for slot, end in zip(received, ends, strict=True)]

    @abstractmethod
    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        """Exchanges one slot."""

    @abstractmethod
    def give_up(self, waited_for: Sequence[int]) -> None:
        """Tells the others not to wait for this rank, and whom it had waited for itself."""


class GroupMailbox(Mailbox):
    """Over the process group itself, so across hosts too."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self._group = weakref.ref(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        devices = (torch.device("cpu"), device, torch.accelerator.current_accelerator(True))
        self._device = next((d for d in devices if d and d.type in self._backends), device)
        if self._device.type not in self._backends:
            raise ValueError(
                f"x is on {device}, and ep_group only carries {sorted(self._backends)} tensors; "
                "move x and the weights there, or use another group"
            )
        self._store = dist.PrefixStore("tileweave", group.get_group_store())
        self._num_waits = 0
        # A group that is closed and opened again starts afresh.
        self._gave_up = f"gave up in opening {self._store.add(f'openings of {self.rank}', 1)}"
        self._answer_roll_call()

    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        padded = bytearray(data.ljust(_SLOT_BYTES, b"\0"))
        slot = torch.frombuffer(padded, dtype=torch.uint8).to(self._device)
        slots = slot.new_empty((self.size, _SLOT_BYTES))
        work = dist.all_gather_into_tensor(slots.view(-1), slot, self._group(), async_op=True)
        self._wait_on_host(work, wait, timeout, self._device)
        return [row.tobytes() for row in slots.cpu().numpy()]

    def finish(self, work: dist.Work, wait: Wait, timeout: float, device: torch.device) -> None:
        """Waits for a collective on `device`. With NCCL and its like only the stream waits, under
        the group's own limit; the next pass's message then finds a rank that has gone."""
        if device.type == "cpu" or self._backends.get(device.type) == "gloo":
            self._wait_on_host(work, wait, timeout, device)
        else:
            work.wait()

    def _wait_on_host(
        self, work: dist.Work, wait: Wait, timeout: float, device: torch.device
    ) -> None:
        gloo = self._backends.get(device.type) == "gloo"
        completes = _completes_blocking if gloo else _completes_polling
        self._num_waits += 1
        deadline, reason = time.monotonic() + timeout, None
        try:
            while reason is None:
                if completes(work, min(timeout / 2, _ROLL_CALL_SECONDS / 2)):
                    return
                self._answer_roll_call()
                if self._store.check([self._gave_up]):
                    reason = f"Rank {self._store.get(self._gave_up).decode()} failed in a call"
                elif time.monotonic() > deadline:
                    reason = timed_out(timeout)
        except RuntimeError as error:
            reason = f"The process group reported: {error}"
        absent = self._roll_call()
        raise peer_error(
            wait._replace(threshold=self.size), self.size - len(absent), absent, reason
        )

    def give_up(self, waited_for: Sequence[int]) -> None:
        if not waited_for:  # Otherwise the others are waiting for the same ranks.
            self._store.set(self._gave_up, str(self.rank))

    def _answer_roll_call(self) -> None:
        self._store.set(str(self.rank), str(self._num_waits))

    def _roll_call(self) -> list[int]:
        """A collective does not say who is missing, so ranks that wait long say so in the store."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        if len(others) == 1:
            return others
        try:
            self._answer_roll_call()
            time.sleep(_ROLL_CALL_SECONDS)
            return [rank for rank in others if self._store.add(str(rank), 0) < self._num_waits]
        except RuntimeError:
            return []


class SharedMailbox(Mailbox):
    """Over shared memory. A rank writes only its own box: two words and two slots used in turn."""

    BYTES = 64 + 2 * _SLOT_BYTES
    _ROUNDS, _GAVE_UP = range(2)

    def __init__(self, rank: int, addresses: Sequence[Address]) -> None:
        super().__init__(rank, len(addresses))
        self._addresses = addresses
        self._boxes = [attach(address) for address in addresses]
        self._words = [np.frombuffer(box, np.int64, 2) for box in self._boxes]

    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        number = int(self._words[self.rank][self._ROUNDS]) + 1
        start = self.BYTES - (1 + number % 2) * _SLOT_BYTES
        self._boxes[self.rank][start : start + len(data)] = data
        fence()
        self._words[self.rank][self._ROUNDS] = number

        def missing() -> tuple[int, list[int]]:
            late = [rank for rank, words in enumerate(self._words) if words[self._ROUNDS] < number]
            return self.size - len(late), late

        self.wait(missing, wait, timeout)
        return [box[start : start + _SLOT_BYTES] for box in self._boxes]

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
