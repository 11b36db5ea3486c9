"""Messages and rows over the process group itself, so across hosts too."""

import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tileweave.transports.heartbeat import HEARTBEAT_SECONDS, Heartbeat
from tileweave.transports.mailbox import SLOT_BYTES, Mailbox, pause
from tileweave_kernels.common.peer_error import Wait, peer_error, timed_out

_CONNECT_SECONDS = 30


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


class GroupMailbox(Mailbox):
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
        self._heartbeat = Heartbeat(group)
        self.has_gloo = self._backends.get("cpu") == "gloo"
        self.between_hosts: dist.ProcessGroupGloo | None = None
        """For the messages of a group without gloo, which would otherwise wait for its stream."""
        self.num_bytes_sent = 0
        """By `all_to_all`, to other ranks."""

    def connect_hosts(self) -> "dist.ProcessGroupGloo":
        """A collective, for `between_hosts`. All ranks must be here."""
        if not dist.is_gloo_available():
            raise RuntimeError("this build of torch has no gloo")
        store = dist.PrefixStore(f"hosts {self._heartbeat.opening}", self._heartbeat.store)
        return dist.ProcessGroupGloo(
            store, self.rank, self.size, timedelta(seconds=_CONNECT_SECONDS)
        )

    def _round(self, data: bytes, wait: Wait, timeout: float) -> list[bytes]:
        """An all-to-all takes one hop, where an all-gather's ring takes one for each rank."""
        padded = bytearray(data.ljust(SLOT_BYTES, b"\0") * self.size)
        slots = torch.frombuffer(padded, dtype=torch.uint8).view(self.size, -1)
        options = dist.AllToAllOptions()
        channel: Any = self.between_hosts or self._group()
        if self.between_hosts:
            options.timeout = timedelta(seconds=min(timeout, 1e9) + 2 * HEARTBEAT_SECONDS)
        else:
            slots = slots.to(self._device)
        received = torch.empty_like(slots)
        work = channel.alltoall_base(received, slots, [], [], options)
        completes = _completes_blocking if self.between_hosts else self._way_to_wait(slots.device)
        self._wait_on_host(work, wait, timeout, completes)
        return [row.tobytes() for row in received.cpu().numpy()]

    def read_all(self, numbers: Tensor, op: str, timeout: float) -> np.ndarray:
        """Every rank's vector of `numbers`, in one read from their device."""
        everyone = numbers.new_empty(self.size * len(numbers))
        work = dist.all_gather_into_tensor(everyone, numbers, self._group(), async_op=True)
        wait = Wait(self.rank, op, "all ranks here", self.size)
        self._wait_on_host(work, wait, timeout, self._way_to_wait(numbers.device))
        return everyone.cpu().numpy().reshape(self.size, -1)

    def all_to_all(
        self, into: Tensor, rows: Tensor, incoming: list[int], outgoing: list[int]
    ) -> dist.Work:
        """Starts to move so many rows from and to each rank. Pass the result to `finish`."""
        self.num_bytes_sent += (len(rows) - outgoing[self.rank]) * rows.shape[1] * rows.itemsize
        return dist.all_to_all_single(into, rows, incoming, outgoing, self._group(), async_op=True)

    def finish(self, work: dist.Work, wait: Wait, timeout: float, device: torch.device) -> None:
        """Waits for a collective on `device`. With NCCL and its like only the stream waits, under
        the group's own limit; the next pass's message then finds a rank that has gone."""
        if device.type == "cpu" or self._backends.get(device.type) == "gloo":
            self._wait_on_host(work, wait, timeout, self._way_to_wait(device))
        else:
            work.wait()

    def give_up(self, waited_for: Sequence[int]) -> None:
        if not waited_for:  # Otherwise the others are waiting for the same ranks.
            self._heartbeat.give_up()

    def _way_to_wait(self, device: torch.device) -> Callable[[dist.Work, float], bool]:
        gloo = self._backends.get(device.type) == "gloo"
        return _completes_blocking if gloo else _completes_polling

    def _wait_on_host(
        self,
        work: dist.Work,
        wait: Wait,
        timeout: float,
        completes: Callable[[dist.Work, float], bool],
    ) -> None:
        self._heartbeat.num_waits += 1
        deadline, reason, failed = time.monotonic() + timeout, None, None
        try:
            while reason is None:
                if completes(work, min(timeout, HEARTBEAT_SECONDS) / 2):
                    return
                if (failed := self._heartbeat.answer()) is not None:
                    reason = f"Rank {failed} failed in a call"
                elif time.monotonic() > deadline:
                    reason = timed_out(timeout)
        except RuntimeError as error:
            reason = f"The process group reported: {error}"
        absent, store_answers = self._heartbeat.absentees()
        if not store_answers:
            reason += ". The group's store does not answer: its host or the network is down"
        elif failed is None:
            reason += ". The others' logs show whether a rank has failed or the network is down"
        num_here = self.size - len(absent) if absent else 1
        raise peer_error(wait._replace(threshold=self.size), num_here, absent, reason)
