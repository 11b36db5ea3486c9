"""The kernel that opens a pass. In the forward it also exchanges the counts, with no host read.

A rank's message is its rows for each of the E experts, then the two halves of a bad id or zero, and
a checksum of its tile sizes. Two boxes are used in turn, as a rank may be one barrier ahead.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.device import report
from tileweave_kernels.triton.moe import failures
from tileweave_kernels.triton.moe.routing import read_expert
from tileweave_kernels.triton.moe.signals import is_broken, on_rank, poll, why_ended

_STEP = tl.constexpr(1024)
_LABEL = tl.constexpr(failures.BARRIER)
_BROKEN, _BAD_ID = tl.constexpr(failures.BROKEN), tl.constexpr(failures.BAD_ID)
_OVERFLOW, _OTHER_TILES = tl.constexpr(failures.OVERFLOW), tl.constexpr(failures.OTHER_TILES)


@triton.jit(do_not_specialize=["rank", "num_counters", "timeout_ms"])
def open_backward(
    peers: tl.tuple,
    rank: tl.tensor,
    num_counters: tl.tensor,
    timeout_ms: tl.tensor,
    G: tl.constexpr,
) -> None:
    _meet(peers, rank, num_counters, timeout_ms, G)


@triton.jit(do_not_specialize=["rank", "num_counters", "timeout_ms", "num_rows", "checksum"])
def open_forward(
    peers: tl.tuple,
    rank: tl.tensor,
    num_counters: tl.tensor,
    timeout_ms: tl.tensor,
    routing: tl.tensor,
    record: tl.tensor,
    num_rows: tl.tensor,
    checksum: tl.tensor,
    counts: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Fills `counts`, [P, E], and the word after it, which is one if the pass must not run.

    `record` is where the sort that made `routing` reported a bad id.
    """
    E: tl.constexpr = G.num_ranks * G.num_experts
    experts = tl.arange(0, triton.next_power_of_2(E))
    boxes = peers.counts + (tl.load(peers.arrivals + G.num_ranks) & 1) * G.num_ranks * (E + 3)
    _, own = read_expert(routing, tl.minimum(experts, E - 1))
    bad_id = tl.load(record + 1)
    if is_broken(peers, G) == 0:
        for peer in range(G.num_ranks):
            box = on_rank(boxes, peers, peer) + rank * (E + 3)
            tl.store(box + experts, own, experts < E)
            tl.store(box + E, bad_id.to(tl.int32))
            tl.store(box + E + 1, (bad_id >> 32).to(tl.int32))
            tl.store(box + E + 2, checksum)
    _meet(peers, rank, num_counters, timeout_ms, G)

    stopped = is_broken(peers, G)
    if stopped == 0:
        stopped = _check_messages(peers, boxes, num_rows, checksum, G)
    for source in range(G.num_ranks):
        present = experts < tl.where(stopped == 0, E, 0)
        theirs = tl.load(boxes + source * (E + 3) + experts, present, 0)
        tl.store(counts + source * E + experts, theirs, experts < E)
    tl.store(counts + G.num_ranks * E, stopped)


@triton.jit
def _meet(
    peers: tl.tuple,
    rank: tl.tensor,
    num_counters: tl.tensor,
    timeout_ms: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Zeroes this rank's counters, and waits until every rank has done so."""
    if is_broken(peers, G) != 0:
        report(peers.refused, (_BROKEN,))
    else:
        size = num_counters * (G.num_ranks + 1)
        for first in range(0, size, _STEP):
            offsets = first + tl.arange(0, _STEP)
            tl.store(peers.counters + offsets, 0, offsets < size)
        tl.debug_barrier()
        turn = tl.atomic_add(peers.arrivals + G.num_ranks, 1, sem="relaxed") + 1
        for step in range(G.num_ranks):
            arrivals = on_rank(peers.arrivals, peers, (rank + step) % G.num_ranks)
            tl.atomic_xchg(arrivals + rank, turn, sem="release", scope="sys")
        present, late = 0, 0
        for peer in range(G.num_ranks):
            here = poll(peers, peers.arrivals + peer, turn, timeout_ms, G) <= 0
            late = tl.where(here, late, peer)
            present += here.to(tl.int32)
        if present < G.num_ranks:
            report(
                peers.timed_out,
                (rank, _LABEL, -1, present, G.num_ranks, late, why_ended(peers, timeout_ms)),
            )


@triton.jit
def _check_messages(
    peers: tl.tuple, boxes: tl.tensor, num_rows: tl.tensor, checksum: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Every rank sees the same messages, so all reach the same verdict: one to stop the pass."""
    E: tl.constexpr = G.num_ranks * G.num_experts
    sources = tl.arange(0, triton.next_power_of_2(G.num_ranks))[:, None]
    experts = tl.arange(0, triton.next_power_of_2(G.num_experts))[None, :]
    inside = (sources < G.num_ranks) & (experts < G.num_experts)
    stopped = 0
    for peer in range(G.num_ranks):
        box = boxes + peer * (E + 3)
        low, high = tl.load(box + E).to(tl.int64), tl.load(box + E + 1).to(tl.int64)
        received = tl.sum(
            tl.load(boxes + sources * (E + 3) + peer * G.num_experts + experts, inside, 0)
        )
        if tl.load(box + E + 2) != checksum:
            report(peers.refused, (_OTHER_TILES, peer))
            stopped = 1
        elif (low != 0) | (high != 0):
            report(peers.refused, (_BAD_ID, peer, high << 32 | low - (low >> 32 << 32), E))
            stopped = 1
        elif received > num_rows:
            report(peers.refused, (_OVERFLOW, peer, received, num_rows))
            stopped = 1
    return stopped
