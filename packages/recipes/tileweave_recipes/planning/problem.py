"""From the command's options to plans. Sizes past the limits are refused before building."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from tileweave_plan import Plan, token_bucket
from tileweave_plan.ascend import TARGET, AscendMoe, plan_ascend_mhc, plan_ascend_moe
from tileweave_plan.ascend.mhc import ascend_mhc_ops
from tileweave_plan.ascend.moe import MOST_TASKS
from tileweave_plan.mhc import mhc_ops, plan_mhc
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.moe import (
    CollectiveMoe,
    MoeSpec,
    MoeSplit,
    ParallelMoe,
    SplitMoe,
    cpu_split,
    plan_collective_moe,
    plan_moe,
    plan_parallel_moe,
)
from tileweave_plan.sizes import ceil_div

MOST_TASKS_TIMES_EVENTS = 2**35
"""Happens-before keeps up to a bit for each pair of a task and an event."""

_DTYPES = {2: "bfloat16", 4: "float32"}


class Problem(NamedTuple):
    """Counts are for one rank, and may be a little high."""

    num_tasks: int
    num_events: int
    num_ranks: int
    build: Callable[[int], Plan[Any]]


def build_plans(options: Namespace) -> list[Plan[Any]]:
    """Every rank's plan, or with `simulate_only` the first rank's."""
    if options.seq_size % options.tp:
        raise ValueError(f"--seq_size {options.seq_size} is not divisible by --tp {options.tp}")
    num_tokens = options.seq_size // options.tp
    problem = (_mhc if options.block == "mhc" else _moe)(options, num_tokens)
    num_ranks = 1 if options.simulate_only else problem.num_ranks
    num_tasks, num_events = problem.num_tasks * num_ranks, problem.num_events * num_ranks
    advice = (
        f"lower --seq_size or --{'hidden_size' if options.block == 'mhc' else 'all_expert_num'}"
    )
    if num_ranks > 1:
        advice += ", or pass --simulate_only, which builds one rank"
    if num_tasks > MOST_TASKS:
        raise ValueError(f"{num_tasks:,} tasks are past the limit of {MOST_TASKS:,}; {advice}")
    if num_tasks * num_events > MOST_TASKS_TIMES_EVENTS:
        raise ValueError(
            f"{num_tasks:,} tasks times {num_events:,} events are past the limit of "
            f"{MOST_TASKS_TIMES_EVENTS:,}; {advice}"
        )
    return [problem.build(rank) for rank in range(num_ranks)]


def _mhc(options: Namespace, num_tokens: int) -> Problem:
    direction, target, ascend = options.direction, options.target, options.target == TARGET
    spec = MhcSpec(
        num_tokens if ascend else token_bucket(num_tokens),
        options.hidden_size,
        options.num_streams,
        shifted=options.form == "shifted",
        dtype=_DTYPES[options.dtype_size],
        token_tile=options.split if ascend else None,
    )
    ops = ascend_mhc_ops(spec, direction) if ascend else mhc_ops(spec, direction, target)
    rows = {op: ceil_div(spec.num_tokens, op.rows or spec.num_tokens) for op in ops}
    num_tasks = sum(count * ceil_div(spec.hidden_size, op.columns) for op, count in rows.items())

    def build(rank: int) -> Plan[MhcSpec]:
        if ascend:
            return plan_ascend_mhc(spec, direction, options.num_cube_cores)
        return plan_mhc(spec, direction, target)

    return Problem(num_tasks + ascend, sum(rows.values()), 1, build)


def _moe(options: Namespace, num_tokens: int) -> Problem:
    num_experts, ep, direction = options.all_expert_num, options.ep, options.direction
    if num_experts % ep:
        raise ValueError(f"--all_expert_num {num_experts} is not divisible by --ep {ep}")
    if options.top_k > num_experts:
        raise ValueError(f"--top_k {options.top_k} is more than --all_expert_num {num_experts}")
    if options.target != TARGET:
        return _block_moe(options, token_bucket(num_tokens))
    sizes = (options.hidden_size, options.intermediate_size, num_experts, options.top_k, ep)
    device = (options.dtype_size, options.num_cube_cores, options.split, options.layout)
    spec = AscendMoe(num_tokens, *sizes, *device)
    num_events = 4 * spec.num_local_experts + 1
    return Problem(
        spec.num_tasks(direction), num_events, ep, lambda r: plan_ascend_moe(spec, direction, r)
    )


def _block_moe(options: Namespace, num_tokens: int) -> Problem:
    """What the torch and Triton backends run, with receive buffers at their first size."""
    ep, direction = options.ep, options.direction
    sizes = (options.hidden_size, options.intermediate_size, options.all_expert_num // ep)
    shape = MoeSpec(num_tokens, *sizes, options.top_k, _DTYPES[options.dtype_size])
    if ep > 1 and options.transport == "collective":
        chunked = CollectiveMoe.of(shape, ep)
        count = 3 * chunked.num_chunks + 1
        return Problem(
            count, count, ep, lambda r: plan_collective_moe(chunked, direction, r, options.target)
        )
    split = cpu_split(shape) if options.target == "cpu" else _sm90_split(shape)
    num_rows = ceil_div(5 * num_tokens * options.top_k, 4)
    spec = ParallelMoe(shape, split, ep, num_rows, options.transport)
    num_blocks = (spec.owner if ep > 1 else SplitMoe(shape, split)).num_blocks
    hidden, width = shape.hidden_size, shape.intermediate_size
    num_tasks = 2 * ceil_div(num_tokens, split.combine) + 3 * ep * (num_blocks + 1)
    if direction == "forward":
        per_block = ceil_div(width, split.up_proj) + ceil_div(hidden, split.down_proj)
    else:
        per_block = ceil_div(width, split.act_grad) + ceil_div(hidden, split.gate_grad)
        w1 = 2 * ceil_div(width, split.w1_grad.rows) * ceil_div(hidden, split.w1_grad.columns)
        w2 = ceil_div(hidden, split.w2_grad.rows) * ceil_div(width, split.w2_grad.columns)
        num_tasks += shape.num_experts * (w1 + w2)

    def build(rank: int) -> Plan[Any]:
        return (
            plan_parallel_moe(spec, direction, rank)
            if ep > 1
            else plan_moe(shape, split, direction)
        )

    return Problem(num_tasks + num_blocks * per_block, 5 * (num_blocks + 1), ep, build)


def _sm90_split(shape: MoeSpec) -> MoeSplit:
    """Imported here, since the kernels' tile table brings in torch."""
    from tileweave_kernels.triton.moe.stages import fit_tiling, split_of
    from tileweave_kernels.triton.tile_table import tiling_for

    return split_of(fit_tiling(tiling_for(shape, 90), shape))
