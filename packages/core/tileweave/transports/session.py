"""What a process keeps for each expert-parallel group."""

import atexit
import json
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from tileweave.transports.agreement import Disagreement
from tileweave.transports.mailbox import GroupMailbox, Mailbox, SharedMailbox
from tileweave.transports.shared_memory import Address, Segment
from tileweave_kernels.peer_error import PeerError

if TYPE_CHECKING:
    from tileweave.transports.buffers import Buffers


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
        self.why_unshared = self._share_mailbox(timeout)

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
        try:
            yield
        except Disagreement as disagreement:
            raise disagreement.args[0] from None
        except BaseException as error:
            self.failure = f"{type(error).__name__}: {error}"
            if isinstance(self.mailbox, SharedMailbox):
                self.mailbox.give_up(error.ranks if isinstance(error, PeerError) else ())
            raise

    def close(self) -> None:
        for buffers in self.buffers.values():
            buffers.free()
        self.buffers.clear()
        self.mailbox, self.segment = self.over_group, None

    def _share_mailbox(self, timeout: float) -> str | None:
        segment, problem = self.attempt(lambda: Segment(SharedMailbox.BYTES), timeout)
        if segment:
            addresses = [Address(*a) for a in self.all_gather(segment.address, "set-up", timeout)]
            mailbox, problem = self.attempt(lambda: SharedMailbox(self.rank, addresses), timeout)
            if mailbox:
                self.mailbox, self.segment = mailbox, segment
        return problem and f"the ranks cannot share host memory ({problem})"


# A session goes with its group, and must not keep a destroyed group's threads alive.
_sessions: weakref.WeakKeyDictionary[dist.ProcessGroup, Session] = weakref.WeakKeyDictionary()


def session_for(group: dist.ProcessGroup, device: torch.device, timeout: float) -> Session:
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
