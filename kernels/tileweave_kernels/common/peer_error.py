"""The error that ends a wait for another rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

type Poll = Callable[[], tuple[int, list[int]]]
"""Returns an event's count, and the ranks that still owe it a signal."""


class Wait(NamedTuple):
    """What a rank waits for. Ranks are counted within the expert-parallel group."""

    rank: int
    op: str
    event: str
    threshold: int
    expert: str = "any"
    """The global id, or range of ids, that the waiting task works on."""


class PeerError(RuntimeError):
    """Another rank of the expert-parallel group died, stalled or skipped a call.

    Attributes:
        ranks: Those whose signals were missing, as far as they could be told.
    """

    ranks: tuple[int, ...] = ()


def peer_error(wait: Wait, count: int, ranks: Sequence[int], reason: str) -> PeerError:
    whom = name_ranks(ranks) if ranks else "another rank"
    error = PeerError(
        f"rank {wait.rank} of ep_group waited for {whom} in op '{wait.op}', expert {wait.expert}: "
        f"event '{wait.event}' has count {count} of {wait.threshold}. {reason}"
    )
    error.ranks = tuple(ranks)
    return error


def timed_out(timeout: float) -> str:
    return (
        f"The limit of {timeout:g} s has passed. Every rank must make the same calls, forward and "
        "backward; if a rank is only slow, raise timeout= or TILEWEAVE_TIMEOUT"
    )


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


def name_experts(first: int, count: int) -> str:
    return str(first) if count == 1 else f"{first} to {first + count - 1}"
