"""Plans for the mHC boundary: each target's ops, cut into tasks and joined by events."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import groupby

import numpy as np

from tileweave_plan.builder import PlanBuilder
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc.graph import Group, MhcOp, MhcSpec, fuse, mhc_graph
from tileweave_plan.model import Direction, Plan, Tile
from tileweave_plan.sizes import ceil_div
from tileweave_plan.table import Run, TableBuilder

_CPU_TILE_VALUES = 1 << 18
"""Stream values in a `cpu` tile: few enough that the next step finds them in the core's cache."""

_CPU_MAPPING_ROWS = 8192
_SM90_MULTIPROCESSORS = 132
_MOST_NATIVE_TASKS = 256
_NOT_BY_TOKEN = ("pack_phi", "phi_grad", "parameter_sum")


def _cpu_groups(spec: MhcSpec) -> list[Group]:
    """One op for each step. The mapping is many tiny operations, so it takes many tokens."""
    hidden = spec.hidden_size
    rows = spec.token_tile or max(_CPU_TILE_VALUES // (spec.num_streams * hidden), 1)
    if spec.shifted:
        forward = ["post_mix", "projection", "input_mix", "rms_norm", "mapping"]
    else:
        forward = ["post_mix", "projection", "mapping", "input_mix", "rms_norm"]
    backward = [step for step in mhc_graph(spec, "backward") if step != "pack_phi"]
    many = max(rows, _CPU_MAPPING_ROWS)
    special = {"mapping": many, "mapping_grad": many, "mix_sum": many, "parameter_sum": None}
    return [Group(step, (step,), special.get(step, rows), hidden) for step in forward + backward]


def _sm90_groups(spec: MhcSpec) -> list[Group]:
    """Every op is one kernel, and the streams cross device memory once in each."""
    hidden = spec.hidden_size
    # A tensor-core tile has a power of two of rows, and at least 16.
    most = min(spec.token_tile or 64, 64) if spec.has_wide_tiles else 16
    streams_rows = max(1 << most.bit_length() - 1, 16)

    def split(rows: int, num_tasks: int) -> int:
        """Columns for a task of `rows` tokens, so that there are about `num_tasks` tasks."""
        num_splits = max(num_tasks // ceil_div(spec.num_tokens, rows), 1)
        return max(ceil_div(hidden, num_splits * 128), 4) * 128

    fused = ("post_mix", "projection", "input_mix") if spec.shifted else ("post_mix", "projection")
    block_input = ("rms_norm",) if spec.shifted else ("input_mix", "rms_norm")
    streams_grad = ("projection_grad", "input_mix_grad", "post_mix_grad")
    mapping_rows = 2 if spec.num_streams > 4 else 8
    # Each range of tokens leaves a partial sum as large as phi, so there are only a few.
    columns = 64 if spec.has_wide_tiles else 32
    num_ranges = max(2 * _SM90_MULTIPROCESSORS // ceil_div(hidden, columns), 1)
    range_rows = max(ceil_div(spec.num_tokens, num_ranges * 32) * 32, 256)
    return [
        Group("pack_phi", ("pack_phi",), None, 32),
        Group("streams", fused, streams_rows, split(streams_rows, 4 * _SM90_MULTIPROCESSORS)),
        Group("mapping", ("mapping",), mapping_rows, hidden),
        Group("block_input", block_input, 1, hidden),
        Group("pre_grad", ("pre_grad",), 1, hidden),
        Group("mapping_grad", ("mapping_grad",), mapping_rows, hidden),
        Group("parameter_grad", ("norm_grad", "phi_grad"), range_rows, columns),
        Group("parameter_sum", ("parameter_sum",), None, 32),
        Group("overlap_sum", ("overlap_sum",), 32, hidden),
        Group("streams_grad", streams_grad, 16, split(16, 4 * _SM90_MULTIPROCESSORS)),
        Group("mix_sum", ("mix_sum",), 32, hidden),
    ]


def _native_groups(spec: MhcSpec) -> list[Group]:
    """One op takes a task's tokens through a whole pass, a cached tile at a time. Only phi's
    gradient is left for later, since each range of tokens leaves a partial sum as large as phi."""
    hidden, rows = spec.hidden_size, spec.token_tile or 32
    forward, backward = (
        tuple(step for step in mhc_graph(spec, direction) if step not in _NOT_BY_TOKEN)
        for direction in ("forward", "backward")
    )
    grad_rows = max(rows, ceil_div(spec.num_tokens, _MOST_NATIVE_TASKS))
    return [
        Group("boundary", forward, rows, hidden),
        Group("boundary_grad", backward, grad_rows, hidden),
        Group("phi_grad", ("phi_grad",), 16 * max(grad_rows, 32), 64),
        Group("parameter_sum", ("parameter_sum",), None, 64),
    ]


_TARGETS: dict[str, Callable[[MhcSpec], list[Group]]] = {
    "cpu": _cpu_groups,
    "native": _native_groups,
    "sm90": _sm90_groups,
}


def mhc_ops(spec: MhcSpec, direction: Direction, target: str) -> tuple[MhcOp, ...]:
    if target not in _TARGETS:
        raise ValueError(f"target={target!r} has no mHC plan; use one of {sorted(_TARGETS)}")
    return fuse(spec, direction, _TARGETS[target](spec))


@lru_cache(PLANS_KEPT)
def plan_mhc(spec: MhcSpec, direction: Direction, target: str) -> Plan[MhcSpec]:
    """The cached plan of one pass. Its ops are `MhcOp`s."""
    ops = mhc_ops(spec, direction, target)
    if target == "native":
        return _as_table(spec, direction, ops)
    # A GPU finishes one kernel before the next. A CPU takes a tile as far as it can while cached.
    schedule = cache(partial(schedule_mhc, spec, ops, tile_by_tile=target != "sm90"))
    events, queues = lambda: schedule().events(), lambda: schedule().queues()
    return Plan("mhc", direction, target, spec, ops, events, queues)


def _as_table(spec: MhcSpec, direction: Direction, ops: tuple[MhcOp, ...]) -> Plan[MhcSpec]:
    """Each op waits for the whole of the one before it, which takes a single event."""
    builder, waits = TableBuilder(ops), list[str]()
    for op in ops:
        num_rows = ceil_div(spec.num_tokens, op.rows or spec.num_tokens)
        row, column = np.indices((num_rows, ceil_div(spec.hidden_size, op.columns))).reshape(2, -1)
        builder.interleave(
            [[Run(op.name, row, {"row": row, "column": column}, 0, waits, [op.name])]]
        )
        waits = [op.name]
    return builder.plan("mhc", direction, "native", spec, 0, 1)


def schedule_mhc(spec: MhcSpec, ops: tuple[MhcOp, ...], tile_by_tile: bool) -> PlanBuilder:
    """Orders the tasks. Each waits for the rows it reads; the last writers signal "done"."""
    producers = {
        op.name: [earlier for earlier in ops[:index] if set(earlier.writes) & set(op.reads)]
        for index, op in enumerate(ops)
    }
    awaited = {producer.name for earlier in producers.values() for producer in earlier}
    builder = PlanBuilder()
    for op, row in _row_tiles(spec, ops, tile_by_tile):
        waits = [
            f"{producer.name}[{index}]"
            for producer in producers[op.name]
            for index in _overlap(spec, op, row, producer)
        ]
        tiles = [Tile(row, column) for column in range(ceil_div(spec.hidden_size, op.columns))]
        signal = f"{op.name}[{row}]" if op.name in awaited else "done"
        builder.add(op.name, tiles, waits, [signal])
    return builder


def _row_tiles(
    spec: MhcSpec, ops: tuple[MhcOp, ...], tile_by_tile: bool
) -> Iterator[tuple[MhcOp, int]]:
    runs = [list(run) for _, run in groupby(ops, lambda op: op.rows if tile_by_tile else op.name)]
    for run in runs:
        for row in range(ceil_div(spec.num_tokens, run[0].rows or spec.num_tokens)):
            yield from ((op, row) for op in run)


def _overlap(spec: MhcSpec, op: MhcOp, row: int, producer: MhcOp) -> range:
    """The producer's row tiles that share a token with this one."""
    ours, theirs = op.rows or spec.num_tokens, producer.rows or spec.num_tokens
    return range(row * ours // theirs, ceil_div(min((row + 1) * ours, spec.num_tokens), theirs))
