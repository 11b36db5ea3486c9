"""How a kernel waits for an event, and how it reaches and signals another rank's window.

`peers` is a `group.Peers`, and `G` a `group.Group`. A wait that runs out marks the window as
broken for good: a signal that came late could otherwise be counted in the next pass.
"""

import triton
import triton.language as tl

from tileweave_kernels.triton.clock import nap, now
from tileweave_kernels.triton.device import INTERPRETED, report
from tileweave_kernels.triton.moe.task_table import read_wait

_PAGE = tl.constexpr(256)
"""Windows lie a multiple of this many bytes apart, which lets copies use wide accesses."""
_POLLS_A_LOOK = tl.constexpr(16 if INTERPRETED.value else 4096)
"""At the watchdog's word, which lies across the bus in host memory."""


@triton.jit
def wait_here(counter: tl.tensor, threshold: tl.tensor, max_polls: tl.tensor) -> tl.tensor:
    """Polls until the counter reaches `threshold`, or `max_polls` times. Returns the last count."""
    count = tl.atomic_add(counter, 0, sem="acquire")
    polls = 0
    while (count < threshold) & (polls < max_polls):
        count = tl.atomic_add(counter, 0, sem="acquire")
        polls += 1
    return count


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
def total_of(counters: tl.tensor, counter: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """In a group it follows a column for each rank."""
    if G is None:
        return counters + counter
    else:
        return counters + counter * (G.num_ranks + 1) + G.num_ranks


@triton.jit
def poll(
    peers: tl.tuple, word: tl.tensor, target: tl.tensor, timeout_ms: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    """Waits until `word` reaches `target`, the time is up, a rank has gone or another wait failed.

    Returns by how much it is short. The difference is right when the word has wrapped around.
    """
    short = target - tl.atomic_add(word, 0, sem="acquire", scope="sys")
    if short > 0:
        deadline = now() + timeout_ms.to(tl.int64) * 1_000_000
        stop, polls = is_broken(peers, G), tl.zeros((), tl.int32)
        while (short > 0) & (stop == 0):
            nap()
            short = target - tl.atomic_add(word, 0, sem="acquire", scope="sys")
            polls += 1
            gone = tl.load(peers.watchdog, polls % _POLLS_A_LOOK == 0, 0, volatile=True)
            # Each thread reads its own time. One thread runs the atomic, and all get its answer.
            expired = ((now() > deadline) | (gone != 0)) & (short > 0)
            stop = tl.atomic_or(_health(peers, G), expired.to(tl.int32), sem="relaxed")
    return short


@triton.jit
def why_ended(peers: tl.tuple, timeout_ms: tl.tensor) -> tl.tensor:
    """For a failed wait's report: its limit, or minus the watchdog's word."""
    gone = tl.load(peers.watchdog, volatile=True)
    return tl.where(gone != 0, -gone, timeout_ms)


@triton.jit
def may_run(peers: tl.tuple, G: tl.constexpr) -> tl.tensor:
    """Whether the pass's barrier let it start."""
    stopped = tl.load(peers.agreed_counts + G.num_ranks * G.num_ranks * G.num_experts)
    return (stopped | is_broken(peers, G)) == 0


@triton.jit
def wait_for_peers(
    peers: tl.tuple,
    task: tl.tensor,
    num_left: tl.tensor,
    ready: tl.tensor,
    timeout_ms: tl.tensor,
    G: tl.constexpr,
) -> tl.tensor:
    """Whether the task's events have fired. It is `num_left` tasks from the end of the queue."""
    for place in range(2):
        counter, threshold = read_wait(task, place, 0)
        if ready & (counter > 0):
            ready = poll(peers, total_of(peers.counters, counter, G), threshold, timeout_ms, G) <= 0
            if ready == 0:
                tl.atomic_max(peers.counters + 1, 2 * num_left - place)
    return ready


@triton.jit
def earliest_failure(peers: tl.tuple, num_tasks: tl.tensor) -> tl.tensor:
    """Twice the index of the first task whose wait failed, plus that wait's place. It is
    forgotten, for the pass's next launch."""
    return 2 * num_tasks - tl.atomic_xchg(peers.counters + 1, 0)


@triton.jit
def report_wait(
    peers: tl.tuple,
    task: tl.tensor,
    place: tl.tensor,
    label: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    timeout_ms: tl.tensor,
    G: tl.constexpr,
) -> None:
    counter, threshold = read_wait(task, place, 0)
    sources = tl.arange(0, triton.next_power_of_2(G.num_ranks))
    columns = peers.counters + counter * (G.num_ranks + 1) + sources
    shares = tl.load(columns, sources < G.num_ranks, 0, volatile=True)
    fewest = tl.argmin(tl.where(sources < G.num_ranks, shares, threshold), 0)
    late = tl.where(tl.sum(shares) > 0, fewest, rank)  # Only peer signals fill the columns.
    count = tl.load(total_of(peers.counters, counter, G), volatile=True)
    report(
        peers.timed_out, (rank, label, expert, count, threshold, late, why_ended(peers, timeout_ms))
    )
