"""What a process keeps for each group."""

import atexit
import json
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tileweave.transports.agreement import Disagreement, Label, Terms, agree, refuse
from tileweave.transports.buffers import Buffers
from tileweave.transports.mailbox import Mailbox, SharedMailbox
from tileweave.transports.over_group import GroupMailbox
from tileweave.transports.shared_memory import Address, Segment
from tileweave.transports.watchdog import Watchdog
from tileweave_kernels.common.peer_error import PeerError

_logger = logging.getLogger("tileweave")
_TWO_THREADS = (
    "two threads are using one ep_group at once, so its ranks cannot keep their calls in one "
    "order; give each thread a process group of its own"
)


class _RefusedType(TypeError, ValueError):
    """The other ranks get a `ValueError`, so one handler keeps them all in step."""


class Session:
    """Opening one is a collective: the ranks find out whether they share a host."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.over_group = GroupMailbox(group, device)
        self.mailbox: Mailbox = self.over_group
        self.buffers: dict[Hashable, Buffers] = {}
        self.choices: dict[Hashable, str] = {}
        self.num_calls = 0
        self.failure: str | None = None
        self.segment: Segment | None = None
        self.labels = WeakTensorKeyDictionary()
        """Of parameters whose layers have no other."""
        self._awaited = False
        self._in_use = threading.RLock()
        self._watchdogs: dict[str, Watchdog] = {}
        self.why_unshared = self._share_mailbox(timeout)
        if self.why_unshared and not self.over_group.has_gloo:
            self._connect_hosts(timeout)

    def all_gather(self, value: Any, op: str, timeout: float) -> list[Any]:
        """Every rank's `value`, which JSON can hold."""
        messages = self.mailbox.all_gather(json.dumps(value).encode(), op, timeout)
        return [json.loads(message) for message in messages]

    def attempt[T](self, action: Callable[[], T], timeout: float) -> tuple[T | None, str | None]:
        """Runs `action` on all ranks. Returns its result, or else why it failed on one of them."""
        result = problem = None
        try:
            result = action()
        except (OSError, RuntimeError) as error:
            problem = f"on rank {self.rank}, {error}"
        problem = next(filter(None, self.all_gather(problem, "set-up", timeout)), None)
        return (None, problem) if problem else (result, None)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that all ranks do together. Leaving it alone ends the session."""
        if self.failure:
            raise PeerError(f"ep_group is unusable after an earlier failure: {self.failure}")
        is_alone = self._in_use.acquire(blocking=False)
        try:
            if not is_alone:  # The ranks could each let another thread's call go first.
                raise RuntimeError(_TWO_THREADS)
            yield
        except Disagreement as disagreement:
            disagreement.args[0].known_to_all_ranks = True
            raise disagreement.args[0] from None
        except BaseException as error:
            self.failure = f"{type(error).__name__}: {error}"
            with suppress(RuntimeError):  # The store may be what has failed.
                for mailbox in dict.fromkeys([self.mailbox, self.over_group]):
                    mailbox.give_up(error.ranks if isinstance(error, PeerError) else ())
            raise
        finally:
            if is_alone:
                self._in_use.release()

    @contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        """Around a pass. An error before its `agree` reaches all ranks, and the group goes on."""
        with self.in_step():
            self.reopen()
            try:
                yield
            except Exception as error:
                if hasattr(error, "known_to_all_ranks"):  # From a forward that was run again.
                    raise Disagreement(error) from None
                if isinstance(error, Disagreement | PeerError) or not self._awaited:
                    raise
                refuse(self.mailbox, error, timeout)
                shared = _RefusedType(*error.args) if type(error) is TypeError else error
                raise Disagreement(shared.with_traceback(error.__traceback__)) from None

    def reopen(self) -> None:
        """Says that the other ranks are going to wait for this one in `agree`."""
        self._awaited = True

    def agree(
        self,
        step: str,
        terms: Terms | None,
        numbers: Sequence[int],
        timeout: float,
        label: Label | None = None,
    ) -> np.ndarray:
        self._awaited = False
        return agree(self.mailbox, step, terms, numbers, timeout, label)

    def watchdog(self, device: torch.device) -> Tensor:
        """`Watchdog.word`, for kernels on `device`. The ranks must share a host."""
        if device.type not in self._watchdogs:
            assert isinstance(self.mailbox, SharedMailbox)
            self._watchdogs[device.type] = Watchdog(self.mailbox, device)
        return self._watchdogs[device.type].word

    def close(self) -> None:
        for buffers in self.buffers.values():
            buffers.free()
        self.buffers.clear()
        while self._watchdogs:
            self._watchdogs.popitem()[1].stop()
        self.mailbox, self.segment = self.over_group, None

    def _share_mailbox(self, timeout: float) -> str | None:
        segment, problem = self.attempt(lambda: Segment(SharedMailbox.BYTES), timeout)
        if segment:
            addresses = [Address(*a) for a in self.all_gather(segment.address, "set-up", timeout)]
            mailbox, problem = self.attempt(lambda: SharedMailbox(self.rank, addresses), timeout)
            if mailbox:
                self.mailbox, self.segment = mailbox, segment
        return problem and f"the ranks cannot share host memory ({problem})"

    def _connect_hosts(self, timeout: float) -> None:
        self.over_group.between_hosts, problem = self.attempt(
            self.over_group.connect_hosts, timeout
        )
        if problem:
            _logger.warning(
                "the hosts of ep_group cannot reach each other over gloo (%s), so each pass opens "
                "by waiting for the device; set GLOO_SOCKET_IFNAME to their network interface",
                problem,
            )


# A session goes with its group, and must not keep a destroyed group's threads alive.
_sessions: weakref.WeakKeyDictionary[dist.ProcessGroup, Session] = weakref.WeakKeyDictionary()
_opening: weakref.WeakKeyDictionary[dist.ProcessGroup, threading.Lock] = weakref.WeakKeyDictionary()


def session_for(group: dist.ProcessGroup, device: torch.device, timeout: float) -> Session:
    if group not in _sessions:
        with _opening.setdefault(group, threading.Lock()):
            if group not in _sessions:
                _sessions[group] = Session(group, device, timeout)
    return _sessions[group]


@atexit.register
def close() -> None:
    """Frees the buffers of every expert-parallel group. It waits for no other rank.

    If the group is used again, all its ranks must have closed; they then set up afresh.
    """
    while _sessions:
        _sessions.popitem()[1].close()
