"""The two kernels that run a plan: the megakernel runs all of it, the stage kernel one op.

A group's staged pass has both: stage kernels for the matmuls, and between them a megakernel with
only the other ops. `call` is the experts' side of a pass. In a group, `source` is the tokens' side,
`peers` a `group.Peers` and `G` a `group.Group`; on one rank they are None.
"""

import linecache
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tileweave_kernels.triton.clock import ENDED, STARTED, multiprocessor, stamp, stamp_drawn
from tileweave_kernels.triton.device import INTERPRETED, execute, report
from tileweave_kernels.triton.moe import failures
from tileweave_kernels.triton.moe.fp8.matmuls import run_fp8_tile
from tileweave_kernels.triton.moe.links import fill_rows, publish, send, send_home
from tileweave_kernels.triton.moe.matmuls import act_grad, project, up_proj, weight_grad
from tileweave_kernels.triton.moe.movement import combine, dispatch
from tileweave_kernels.triton.moe.operands import Operand
from tileweave_kernels.triton.moe.routing import Sections, read_block, read_header, sections
from tileweave_kernels.triton.moe.signals import (
    earliest_failure,
    may_run,
    report_wait,
    signal_peer,
    total_of,
    wait_for_peers,
    wait_here,
)
from tileweave_kernels.triton.moe.task_table import (
    BLOCK,
    COLUMN,
    EXPERT,
    OP,
    PEER,
    PEER_SIGNAL,
    ROW,
    SIGNALS,
    read_wait,
    task_at,
)

_TIMED_OUT, _TILES_CHANGED = tl.constexpr(failures.NO_SIGNAL), tl.constexpr(failures.TILES_CHANGED)


class Sizes(NamedTuple):
    num_tokens: tl.tensor
    num_rows: tl.tensor
    """The tokens of the experts' side, which in a group are the rows received."""
    rank: tl.tensor


class Tile(NamedTuple):
    row: tl.tensor
    column: tl.tensor
    expert: tl.tensor


@triton.jit
def _read_tile(task: tl.tensor) -> tuple:
    return Tile(tl.load(task + ROW), tl.load(task + COLUMN), tl.load(task + EXPERT))


@triton.jit
def run_tile(
    call: tl.tuple, num_tokens: tl.tensor, operands: tl.tuple, tile: tl.tuple, S: tl.constexpr
) -> None:
    rows = sections(call.routing, num_tokens * S.top_k, S.num_experts)
    if S.fp8 is not None:
        run_fp8_tile(call, rows, operands, tile, S)
    elif S.op == "up_proj":
        up_proj(call, rows, operands, tile.row, tile.column, S)
    elif S.op == "act_grad":
        act_grad(call, rows, operands, tile.row, tile.column, S)
    elif S.on_expert:
        weight_grad(call, rows, operands, tile.row, tile.column, tile.expert, S)
    elif S.left is not None:
        project(rows, operands, tile.row, tile.column, S)
    elif S.op == "combine":
        if tile.row * S.rows < num_tokens:
            combine(call, rows, num_tokens, tile.row, S)
    elif S.op == "dispatch" and call.dy is not None:
        dispatch(rows, call.dy, call.dy_rows, tile.row, S)
    else:
        dispatch(rows, call.x, call.x_rows, tile.row, S)


@triton.jit
def run_linked_tile(
    call: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    task: tl.tensor,
    sizes: tl.tuple,
    operands: tl.tuple,
    S: tl.constexpr,
    G: tl.constexpr,
) -> None:
    row, peer = tl.load(task + ROW), tl.load(task + PEER)
    own = sections(call.routing, sizes.num_rows, G.num_experts)
    sent = sections(source.routing, sizes.num_tokens * S.top_k, S.num_experts)
    if S.op == "dispatch" or S.op == "redispatch":
        send(call, source, peers, own, sent, row, peer, sizes.rank, S, G)
    elif S.op == "combine":
        send_home(call, source, peers, row, peer, S, G)
    elif S.op == "publish":
        publish(source, peers, sent, sizes.num_tokens, row, S, G)
    elif S.op == "reduce":
        combine(source, sent, sizes.num_tokens, row, S)
    elif S.on_expert or row < tl.load(call.routing):
        run_tile(call, sizes.num_rows, operands, _read_tile(task), S)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["tasks", "times"])
def stage_kernel(
    call: tl.tuple,
    num_tokens: tl.tensor,
    tasks: tl.tensor,
    record: tl.tensor,
    times: tl.tensor,
    left: Operand,
    right: Operand,
    out: Operand,
    added: tl.tuple,
    S: tl.constexpr,
) -> None:
    """One program for each task of an op. The order of the launches stands in for the events."""
    task = task_at(tasks, tl.program_id(0))
    block, tile = tl.load(task + BLOCK), _read_tile(task)
    num_blocks, block_rows = read_header(call.routing)
    if block_rows != S.block_rows:
        report(record, (_TILES_CHANGED,))
    elif block < num_blocks:
        if times is not None:
            stamp_drawn(times, tl.program_id(0), multiprocessor())
        stamp(times, tl.program_id(0), STARTED)
        run_tile(call, num_tokens, (left, right, out, added), tile, S)
        stamp(times, tl.program_id(0), ENDED)


@triton.jit(do_not_specialize=["num_tokens"])
def reduce_kernel(source: tl.tuple, num_tokens: tl.tensor, S: tl.constexpr) -> None:
    """The reduce tasks alone, for rows that came by all-to-all. The routing is `route_row`."""
    rows = Sections(source.routing, source.routing, source.routing)
    combine(source, rows, num_tokens, tl.program_id(0), S)


@triton.jit
def work(
    call: tl.tuple,
    source: tl.tuple,
    peers: tl.tuple,
    queue: tl.tuple,
    sizes: tl.tuple,
    num_tasks: tl.tensor,
    tail: tl.tensor,
    timeout: tl.tensor,
    label: tl.tensor,
    operands: tl.tuple,
    P: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """The megakernel's loop. Workers draw tickets from `queue.counters[0]`. The tasks are in
    topological order, so what one waits for has been drawn by a worker that is running, however
    few of them there are. A wait ends after `timeout` polls, or in a group milliseconds.

    In a group, a task whose wait fails neither runs nor signals, so no rank takes wrong rows for
    right ones. Where that leaves tokens without a result, they get NaN.
    """
    num_blocks, block_rows = read_header(call.routing)
    if block_rows != P.block_rows:
        report(queue.record, (_TILES_CHANGED,))
        return
    cut = tl.load(queue.cuts + num_blocks)
    num_tickets = cut + num_tasks - tail
    if peers is not None:
        running = may_run(peers, G)
    ticket = tl.atomic_add(queue.counters, 1, sem="relaxed")
    while ticket < num_tickets if INTERPRETED else tl.condition(ticket < num_tickets, not P.hoist):
        index = tl.where(ticket < cut, ticket, ticket - cut + tail)
        task = task_at(queue.tasks, index)
        op, block, tile = tl.load(task + OP), tl.load(task + BLOCK), _read_tile(task)
        counter, threshold = read_wait(task, 0, num_blocks)
        if block < num_blocks:
            stamp_drawn(queue.times, index, tl.program_id(0))
            if peers is None:
                ready: tl.constexpr = True
                if counter > 0:
                    count = wait_here(queue.counters + counter, threshold, timeout)
                    if count < threshold:
                        report(queue.record, (_TIMED_OUT, index, counter - 1, count, threshold))
                        tl.atomic_max(queue.counters, num_tickets, sem="relaxed")
                    _before_reading(P)
            else:
                ready = wait_for_peers(peers, task, num_tasks - index, running, timeout, G)
                _before_reading(P)
            if ready:
                stamp(queue.times, index, STARTED)
                for code in tl.static_range(P.num_ops):
                    if op == code:
                        if peers is None:
                            run_tile(call, sizes.num_rows, operands[code], tile, P.stages[code])
                        else:
                            run_linked_tile(
                                call, source, peers, task, sizes, operands[code], P.stages[code], G
                            )
                stamp(queue.times, index, ENDED)
                _signal(queue.counters, peers, task, sizes.rank, P, G)
            elif op == P.num_ops - 1:
                _spoil(source.out, sizes.num_tokens, tile.row, P.stages[P.num_ops - 1])
        ticket = tl.atomic_add(queue.counters, 1, sem="relaxed")
    if peers is not None:  # noqa: SIM102  The first test is the compiler's.
        # The last worker to leave reports the earliest wait that failed: the others follow from it.
        if ticket == num_tasks + tl.num_programs(0) - 1:
            tl.atomic_xchg(queue.counters, 0)  # A staged pass has further launches.
            failed = earliest_failure(peers, num_tasks)
            if failed < 2 * num_tasks:
                task = task_at(queue.tasks, failed // 2)
                expert = _expert_of(task, call, sizes, P, G)
                named = label.to(tl.int64) << 32 | failed
                report_wait(peers, task, failed % 2, named, expert, sizes.rank, timeout, G)


@triton.jit
def _before_reading(P: tl.constexpr) -> None:
    if P.tma:
        execute("fence.proxy.async;")


@triton.jit
def _signal(
    counters: tl.tensor,
    peers: tl.tuple,
    task: tl.tensor,
    rank: tl.tensor,
    P: tl.constexpr,
    G: tl.constexpr,
) -> None:
    first, second = tl.load(task + SIGNALS), tl.load(task + SIGNALS + 1)
    remote = 0 if peers is None else tl.load(task + PEER_SIGNAL)
    if (first | remote) > 0:
        if P.tma:
            execute("cp.async.bulk.wait_group 0;")
        tl.debug_barrier()
        if first > 0:
            tl.atomic_add(total_of(counters, first, G), 1, sem="release")
        if second > 0:
            tl.atomic_add(total_of(counters, second, G), 1, sem="release")
        if peers is not None:  # noqa: SIM102  The first test is the compiler's.
            if remote > 0:
                signal_peer(peers, remote, tl.load(task + PEER), rank, G)


@triton.jit
def _expert_of(
    task: tl.tensor, call: tl.tuple, sizes: tl.tuple, P: tl.constexpr, G: tl.constexpr
) -> tl.tensor:
    """The global expert of a task that waits for rows, or -1. A first matmul is on blocks."""
    op, first = tl.load(task + OP), sizes.rank * G.num_experts
    expert = tl.full((), -1, tl.int32)
    ON_BLOCKS: tl.constexpr = P.stages[0].takes_rows
    if ON_BLOCKS and op == 0:
        blocks = sections(call.routing, sizes.num_rows, G.num_experts).blocks
        local, _, num_rows = read_block(blocks, tl.load(task + ROW))
        expert = tl.where(num_rows > 0, first + local, -1)
    for code in tl.static_range(P.num_ops):
        if P.stages[code].op == "w1_grad":
            expert = tl.where(op == code, first + tl.load(task + EXPERT), expert)
    return expert


@triton.jit
def _spoil(out: tl.tensor, num_tokens: tl.tensor, run: tl.tensor, S: tl.constexpr) -> None:
    # A global NaN would not equal itself, which Triton takes for a changed constant.
    fill_rows(out, run * S.rows, tl.minimum(run * S.rows + S.rows, num_tokens), float("nan"), S)


_COUNTS = "num_tokens, num_rows, rank, num_tasks, tail, timeout, label"
_ENTRY = """
def megakernel(
    call, source, peers, queue, {counts}, {parameters}, P: tl.constexpr, G: tl.constexpr
):
    sizes, operands = Sizes(num_tokens, num_rows, rank), ({operands},)
    work(call, source, peers, queue, sizes, num_tasks, tail, timeout, label, operands, P, G)
"""


@cache
def megakernel(num_ops: int) -> Any:
    """The kernel around `work`, with four operands for each op.

    Triton takes a tensor descriptor only as an argument of its own, so the signature is written
    out for the number of ops.
    """
    groups = [f"left{code}, right{code}, out{code}, added{code}" for code in range(num_ops)]
    operands = ", ".join(f"({group})" for group in groups)
    text = _ENTRY.format(counts=_COUNTS, parameters=", ".join(groups), operands=operands)
    path = f"{__file__}:megakernel{num_ops}"
    linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    scope = {"__name__": __name__, "tl": tl, "Sizes": Sizes, "work": work}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope["megakernel"], do_not_specialize=_COUNTS.split(", "))
