"""The persistent kernel that runs one rank's push or pull plan."""

import triton
import triton.language as tl

from tileweave_kernels.triton.clock import ENDED, STARTED, stamp, stamp_drawn
from tileweave_kernels.triton.device import execute, report
from tileweave_kernels.triton.moe.links import fill_rows, publish, send, send_home
from tileweave_kernels.triton.moe.movement import combine
from tileweave_kernels.triton.moe.operands import Operand
from tileweave_kernels.triton.moe.parallel_table import TASK_SIZE
from tileweave_kernels.triton.moe.routing import Sections, read_block, sections
from tileweave_kernels.triton.moe.signals import is_broken, poll, signal_peer, total_of
from tileweave_kernels.triton.moe.workers import run_tile

_TASK_SIZE = tl.constexpr(TASK_SIZE)


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "num_tasks", "rank", "timeout_ms"])
def parallel_megakernel(
    owner: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    tasks: tl.tensor,
    times: tl.core.base_value,
    num_tokens: tl.tensor,
    num_rows: tl.tensor,
    num_tasks: tl.tensor,
    rank: tl.tensor,
    timeout_ms: tl.tensor,
    left0: Operand,
    right0: Operand,
    out0: Operand,
    left1: Operand,
    right1: Operand,
    out1: Operand,
    left2: Operand,
    right2: Operand,
    out2: Operand,
    left3: Operand,
    right3: Operand,
    out3: Operand,
    P: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """A task whose wait fails neither runs nor signals, so no rank takes wrong rows for right
    ones. Where that leaves tokens without a result, they get NaN."""
    operands = (
        (left0, right0, out0),
        (left1, right1, out1),
        (left2, right2, out2),
        (left3, right3, out3),
    )
    E: tl.constexpr = G.num_ranks * G.num_experts
    running = (tl.load(peers.agreed_counts + G.num_ranks * E) | is_broken(peers, G)) == 0
    ticket = tl.atomic_add(peers.counters, 1, sem="relaxed")
    while ticket < num_tasks:
        task = tasks + ticket.to(tl.int64) * _TASK_SIZE
        op, row = tl.load(task), tl.load(task + 1)
        stamp_drawn(times, ticket, tl.program_id(0))
        ready = running
        for place in range(2):
            wait = task + 8 + 3 * place
            if ready & (tl.load(wait) > 0):
                total = total_of(peers, tl.load(wait), G)
                ready = poll(peers, total, tl.load(wait + 1), timeout_ms, G) <= 0
                if ready == 0:
                    tl.atomic_max(peers.counters + 1, 2 * (num_tasks - ticket) - place)
        if ready:
            if P.tma:
                execute("fence.proxy.async;")
            stamp(times, ticket, STARTED)
            for code in tl.static_range(P.num_ops):
                if op == code:
                    sizes = (num_tokens, num_rows, rank)
                    _run(owner, source, peers, task, sizes, operands[code % 4], P.stages[code], G)
            stamp(times, ticket, ENDED)
            _signal(peers, task, rank, P, G)
        elif op == P.num_ops - 1:
            _spoil(source.out, num_tokens, row, P.stages[P.num_ops - 1])
        ticket = tl.atomic_add(peers.counters, 1, sem="relaxed")
    # The last worker to leave reports the earliest wait that failed: the others follow from it.
    if ticket == num_tasks + tl.num_programs(0) - 1:
        failed = 2 * num_tasks - tl.atomic_or(peers.counters + 1, 0)
        if failed < 2 * num_tasks:
            task = tasks + (failed // 2).to(tl.int64) * _TASK_SIZE
            own = sections(owner.routing, num_rows, G.num_experts)
            expert = _expert_of(task, own, rank, P, G)
            _report(peers, task + 8 + 3 * (failed % 2), expert, rank, timeout_ms, G)


@triton.jit
def _run(
    owner: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    task: tl.tensor,
    sizes: tl.tuple,
    operands: tl.tuple,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    num_tokens, num_rows, rank = sizes
    row, peer = tl.load(task + 1), tl.load(task + 4)
    own = sections(owner.routing, num_rows, G.num_experts)
    sent = sections(source.routing, num_tokens * S.top_k, S.num_experts)
    if S.op == "dispatch" or S.op == "redispatch":
        send(owner, source, peers, own, sent, row, peer, rank, S, G)
    elif S.op == "combine":
        send_home(owner, source, peers, row, peer, S, G)
    elif S.op == "publish":
        publish(source, peers, sent, num_tokens, row, S, G)
    elif S.op == "reduce":
        combine(source, sent, num_tokens, row, S)
    else:
        ON_EXPERT: tl.constexpr = S.op == "w1_grad" or S.op == "w2_grad"
        if ON_EXPERT or row < tl.load(owner.routing):
            run_tile(owner, num_rows, operands, row, tl.load(task + 2), tl.load(task + 3), S)


@triton.jit
def _report(
    peers: tl.tuple,
    wait: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    timeout_ms: tl.tensor,
    G: tl.constexpr,
) -> None:
    counter, threshold, label = tl.load(wait), tl.load(wait + 1), tl.load(wait + 2)
    sources = tl.arange(0, triton.next_power_of_2(G.num_ranks))
    columns = peers.counters + counter * (G.num_ranks + 1) + sources
    shares = tl.load(columns, sources < G.num_ranks, 0, volatile=True)
    fewest = tl.argmin(tl.where(sources < G.num_ranks, shares, threshold), 0)
    late = tl.where(tl.sum(shares) > 0, fewest, rank)  # Only peer signals fill the columns.
    count = tl.load(total_of(peers, counter, G), volatile=True)
    report(peers.timed_out, (rank, label, expert, count, threshold, late, timeout_ms))


@triton.jit
def _expert_of(
    task: tl.tensor, own: tl.tuple, rank: tl.tensor, P: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """The global expert of a task that waits for rows, or -1. The first stage is on blocks."""
    op = tl.load(task)
    expert = tl.full((), -1, tl.int32)
    if op == 0:
        local, _, num_rows = read_block(own.blocks, tl.load(task + 1))
        expert = tl.where(num_rows > 0, rank * G.num_experts + local, -1)
    for code in tl.static_range(P.num_ops):
        if P.stages[code].op == "w1_grad":
            expert = tl.where(op == code, rank * G.num_experts + tl.load(task + 3), expert)
    return expert


@triton.jit
def _signal(
    peers: tl.tuple, task: tl.tensor, rank: tl.tensor, P: tl.constexpr, G: tl.constexpr
) -> None:
    first, second, remote = tl.load(task + 5), tl.load(task + 6), tl.load(task + 7)
    if (first | remote) > 0:
        if P.tma:
            execute("cp.async.bulk.wait_group 0;")
        tl.debug_barrier()
        if first > 0:
            tl.atomic_add(total_of(peers, first, G), 1, sem="release")
        if second > 0:
            tl.atomic_add(total_of(peers, second, G), 1, sem="release")
        if remote > 0:
            signal_peer(peers, remote, tl.load(task + 4), rank, G)


@triton.jit
def _spoil(out: tl.tensor, num_tokens: tl.tensor, run: tl.tensor, S: tl.constexpr) -> None:
    # A global NaN would not equal itself, which Triton takes for a changed constant.
    fill_rows(out, run * S.rows, tl.minimum(run * S.rows + S.rows, num_tokens), float("nan"), S)


@triton.jit(do_not_specialize=["num_tokens"])
def reduce_kernel(source: tl.tuple, num_tokens: tl.tensor, S: tl.constexpr) -> None:
    """The reduce tasks alone, for rows that came by all-to-all. The routing is `route_row`."""
    combine(
        source,
        Sections(source.routing, source.routing, source.routing),
        num_tokens,
        tl.program_id(0),
        S,
    )
