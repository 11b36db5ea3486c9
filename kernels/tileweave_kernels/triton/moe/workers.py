"""The two kernels that run a plan: the megakernel runs all of it, the stage kernel one op."""

import triton
import triton.language as tl

from tileweave_kernels.triton.clock import ENDED, STARTED, multiprocessor, stamp, stamp_drawn
from tileweave_kernels.triton.device import execute, report
from tileweave_kernels.triton.moe.matmuls import act_grad, project, up_proj, weight_grad
from tileweave_kernels.triton.moe.movement import combine, dispatch
from tileweave_kernels.triton.moe.operands import Operand
from tileweave_kernels.triton.moe.routing import read_header, sections
from tileweave_kernels.triton.moe.task_table import TASK_SIZE

_TASK_SIZE = tl.constexpr(TASK_SIZE)
TIMED_OUT = tl.constexpr(0)
TILES_CHANGED = tl.constexpr(1)


@triton.jit
def run_tile(
    call: tl.tuple,
    num_tokens: tl.tensor,
    operands: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    expert: tl.tensor,
    S: tl.constexpr,
) -> None:
    rows = sections(call.routing, num_tokens * S.top_k, S.num_experts)
    if S.op == "up_proj":
        up_proj(call, rows, operands[0], operands[1], operands[2], row, column, S)
    elif S.op == "act_grad":
        act_grad(call, rows, operands[0], operands[1], operands[2], row, column, S)
    elif S.op == "down_proj" or S.op == "gate_grad":
        project(rows, operands[0], operands[1], operands[2], row, column, S)
    elif S.op == "w1_grad" or S.op == "w2_grad":
        weight_grad(call, rows, operands[0], operands[1], operands[2], row, column, expert, S)
    elif S.op == "combine":
        if row * S.rows < num_tokens:
            combine(call, rows, num_tokens, row, S)
    elif S.op == "dispatch" and call.dy is not None:
        dispatch(rows, call.dy, call.dy_rows, row, S)
    else:
        dispatch(rows, call.x, call.x_rows, row, S)


@triton.jit
def _read_tile(task: tl.tensor) -> tuple:
    """The block that a task needs, or -1, and its row, column and expert."""
    return tl.load(task + 1), tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)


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
    S: tl.constexpr,
) -> None:
    """One program for each task of an op. The order of the launches stands in for the events."""
    block, row, column, expert = _read_tile(tasks + tl.program_id(0).to(tl.int64) * _TASK_SIZE)
    num_blocks, block_rows = read_header(call.routing)
    if block_rows != S.block_rows:
        report(record, (TILES_CHANGED,))
    elif block < num_blocks:
        if times is not None:
            stamp_drawn(times, tl.program_id(0), multiprocessor())
        stamp(times, tl.program_id(0), STARTED)
        run_tile(call, num_tokens, (left, right, out), row, column, expert, S)
        stamp(times, tl.program_id(0), ENDED)


@triton.jit
def wait(counter: tl.tensor, threshold: tl.tensor, max_polls: tl.tensor) -> tl.tensor:
    """Polls until the counter reaches `threshold`, or `max_polls` times. Returns the last count."""
    count = tl.atomic_add(counter, 0, sem="acquire")
    polls = 0
    while (count < threshold) & (polls < max_polls):
        count = tl.atomic_add(counter, 0, sem="acquire")
        polls += 1
    return count


@triton.jit(do_not_specialize=["num_tokens", "num_tasks", "tail", "max_polls"])
def megakernel(
    call: tl.tuple,
    num_tokens: tl.tensor,
    tasks: tl.tensor,
    record: tl.tensor,
    times: tl.tensor,
    cuts: tl.tensor,
    num_tasks: tl.tensor,
    tail: tl.tensor,
    counters: tl.tensor,
    max_polls: tl.tensor,
    # Triton takes tensor descriptors only as arguments of their own, not in tuples.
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
) -> None:
    """Workers draw tickets from `counters[0]`. The queue is in topological order, so whatever a
    task waits for has been drawn by a worker that is running, however few of them there are."""
    operands = (
        (left0, right0, out0),
        (left1, right1, out1),
        (left2, right2, out2),
        (left3, right3, out3),
    )
    num_blocks, block_rows = read_header(call.routing)
    if block_rows != P.block_rows:
        report(record, (TILES_CHANGED,))
        return
    cut = tl.load(cuts + num_blocks)
    num_tickets = cut + num_tasks - tail
    ticket = tl.atomic_add(counters, 1, sem="relaxed")
    while ticket < num_tickets:
        index = tl.where(ticket < cut, ticket, ticket - cut + tail)
        task = tasks + index.to(tl.int64) * _TASK_SIZE
        op = tl.load(task)
        block, row, column, expert = _read_tile(task)
        event, threshold = tl.load(task + 5), tl.load(task + 6) + tl.load(task + 7) * num_blocks
        first_signal, second_signal = tl.load(task + 8), tl.load(task + 9)
        if block < num_blocks:
            stamp_drawn(times, index, tl.program_id(0))
            if event > 0:
                count = wait(counters + event, threshold, max_polls)
                if count < threshold:
                    report(record, (TIMED_OUT, index, event - 1, count, threshold))
                    tl.atomic_max(counters, num_tickets, sem="relaxed")
                if P.tma:
                    execute("fence.proxy.async;")
            stamp(times, index, STARTED)
            for code in tl.static_range(P.num_ops):
                if op == code:
                    run_tile(
                        call, num_tokens, operands[code % 4], row, column, expert, P.stages[code]
                    )
            stamp(times, index, ENDED)
            if first_signal > 0:
                if P.tma:
                    execute("cp.async.bulk.wait_group 0;")
                tl.debug_barrier()
                tl.atomic_add(counters + first_signal, 1, sem="release")
                if second_signal > 0:
                    tl.atomic_add(counters + second_signal, 1, sem="release")
        ticket = tl.atomic_add(counters, 1, sem="relaxed")
