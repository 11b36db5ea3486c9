"""How a kernel reaches another rank's window, signals it, and waits for it.

`peers` is a `group.Peers`, and `G` a `group.Group`. A wait that runs out marks the window as
broken for good: a signal that came late could otherwise be counted in the next pass.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.clock import nap, now

_PAGE = tl.constexpr(256)
"""Windows lie a multiple of this many bytes apart, which lets copies use wide accesses."""


@triton.jit
def on_rank(pointer: tl.tensor, peers: tl.tuple, rank: tl.tensor) -> tl.tensor:
    """The place in `rank`'s window that `pointer` is in this rank's."""
    values_a_page: tl.constexpr = 8 * _PAGE // pointer.dtype.element_ty.primitive_bitwidth
    return pointer + tl.load(peers.addresses + rank) // _PAGE * values_a_page


@triton.jit
def _health(peers: tl.tuple, G: tl.constexpr) -> tl.tensor:
    """One once a wait has run out."""
    return peers.arrivals + G.num_ranks + 1


@triton.jit
def is_broken(peers: tl.tuple, G: tl.constexpr) -> tl.tensor:
    return tl.atomic_add(_health(peers, G), 0, sem="relaxed")


@triton.jit
def signal_peer(
    peers: tl.tuple, counter: tl.tensor, peer: tl.tensor, rank: tl.tensor, G: tl.constexpr
) -> None:
    """Adds one to this rank's column of an event on `peer`, then to the event's total."""
    row = on_rank(peers.counters, peers, peer) + counter * (G.num_ranks + 1)
    tl.atomic_add(row + rank, 1, sem="relaxed", scope="sys")
    tl.atomic_add(row + G.num_ranks, 1, sem="release", scope="sys")


@triton.jit
def total_of(peers: tl.tuple, counter: tl.tensor, G: tl.constexpr) -> tl.tensor:
    return peers.counters + counter * (G.num_ranks + 1) + G.num_ranks


@triton.jit
def poll(
    peers: tl.tuple, word: tl.tensor, target: tl.tensor, timeout_ms: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Waits until `word` reaches `target`, the time is up or another wait has failed.

    Returns by how much it is short. The difference is right when the word has wrapped around.
    """
    short = target - tl.atomic_add(word, 0, sem="acquire", scope="sys")
    if short > 0:
        deadline = now() + timeout_ms.to(tl.int64) * 1_000_000
        stop = is_broken(peers, G)
        while (short > 0) & (stop == 0):
            nap()
            short = target - tl.atomic_add(word, 0, sem="acquire", scope="sys")
            # Each thread reads its own time. One thread runs the atomic, and all get its answer.
            expired = (now() > deadline) & (short > 0)
            stop = tl.atomic_or(_health(peers, G), expired.to(tl.int32), sem="relaxed")
    return short
