"""Runs an `sm90` plan: one launch for each op, in the plan's order, with a program for each task.

Stream order stands in for the plan's events, and tasks past the last token are not launched. A
kernel's parameters are bound by name, from the pass's buffers and from the plan.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, cast

import torch
from triton import next_power_of_2

from tileweave_kernels.mhc_interface import (
    MhcInputs,
    MhcOptions,
    MhcOutputs,
    MhcSaved,
    named_buffers,
)
from tileweave_kernels.triton.mhc.configs import Config, config_of
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT, ceil_div
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc_graph import MhcOp, MhcSpec

_MOST_STREAMS = 8


class Launch(NamedTuple):
    name: str
    config: Config
    num_programs: int
    values: dict[str, Any]


class TritonMhc:
    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        if spec.num_streams > _MOST_STREAMS:
            raise ValueError(
                f"residual has {spec.num_streams} streams, and backend 'triton' takes at most "
                f"{_MOST_STREAMS}; pass backend='torch'"
            )
        return plan_mhc(spec, direction, "sm90")

    def forward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        outputs: MhcOutputs,
        saved: MhcSaved,
    ) -> None:
        _run(plan, options, named_buffers(inputs, saved, outputs))

    def backward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        saved: MhcSaved,
        grad_outputs: MhcOutputs,
        grad_inputs: MhcInputs,
    ) -> None:
        _run(plan, options, named_buffers(inputs, saved, grad_outputs, grad_inputs))


def _run(plan: Plan[MhcSpec], options: MhcOptions, buffers: dict[str, Any]) -> None:
    with torch.cuda.device_of(buffers["residual"]):
        for launch, arguments in bind(plan, options, buffers):
            launch.config.kernel[launch.num_programs,](*arguments, num_warps=launch.config.warps)


def bind(
    plan: Plan[MhcSpec], options: MhcOptions, buffers: dict[str, Any]
) -> Iterator[tuple[Launch, list[Any]]]:
    """Allocates the workspaces, and yields each launch with its arguments."""
    residual = buffers["residual"]
    launches, workspaces = _prepare(plan, options, len(residual))
    buffers = buffers | {
        name: None if layout is None else residual.new_empty(layout[0], dtype=layout[1])
        for name, layout in workspaces.items()
    }
    if buffers["packed_phi"] is None:
        buffers["packed_phi"] = buffers["phi"]
    for launch in launches:
        values = launch.values
        names = launch.config.kernel.arg_names
        yield launch, [values[name] if name in values else buffers[name] for name in names]


@lru_cache(PLANS_KEPT)
def _tasks_per_row(plan: Plan[MhcSpec]) -> Counter[str]:
    return Counter(task.op for task in plan.tasks if task.tile.row == 0)


type Layout = tuple[tuple[int, ...], torch.dtype]


@lru_cache(PLANS_KEPT)
def _prepare(
    plan: Plan[MhcSpec], options: MhcOptions, num_tokens: int
) -> tuple[list[Launch], dict[str, Layout | None]]:
    spec, ops = plan.spec, cast(tuple[MhcOp, ...], plan.ops)
    n, hidden, num_logits = spec.num_streams, spec.hidden_size, spec.num_logits
    padded_logits = max(next_power_of_2(num_logits), 16)
    across = _tasks_per_row(plan)
    down = Counter({op.name: ceil_div(num_tokens, op.rows or num_tokens) for op in ops})
    num_splits = across["streams" if plan.direction == "forward" else "streams_grad"]
    num_ranges, num_overlaps = down["parameter_grad"], across["parameter_grad"]
    common = {
        "num_tokens": num_tokens,
        "num_splits": num_splits,
        "num_ranges": num_ranges,
        "num_logit_sums": down["mapping_grad"],
        "hc_eps": options.hc_eps,
        "norm_eps": options.norm_eps,
        "projection_eps": options.projection_eps,
        "N": n,
        "H": hidden,
        "K": num_logits,
        "K_BLOCK": padded_logits,
        "SHIFTED": spec.shifted,
        "NUM_OVERLAPS": num_overlaps,
        "NUM_ITERS": options.num_iters,
        "EPS_INSIDE_SQRT": options.eps_inside_sqrt,
    }
    launches = []
    for op in ops:
        config = config_of(op, spec)
        tile = {
            "ROWS": op.rows,
            "COLUMNS": op.columns,
            "BLOCK": config.block,
            "STAGES": config.stages,
            "split_blocks": op.columns // config.block,
            "range_blocks": (op.rows or 0) // config.block,
            "FLIP": False,
            "RUN": 8,
        } | (config.extra or {})
        launches.append(Launch(op.name, config, down[op.name] * across[op.name], common | tile))

    steps = {step for op in ops for step in op.steps}

    def workspace(step: str, *shape: int, dtype: torch.dtype = torch.float32) -> Layout | None:
        return (shape, dtype) if step in steps else None

    halves, operand = (2, torch.bfloat16) if spec.dtype == "bfloat16" else (1, torch.float32)
    return launches, {
        "packed_phi": workspace("pack_phi", halves, num_logits, n * hidden, dtype=operand),
        "projection_sums": workspace("projection", num_splits, num_tokens, num_logits + 1),
        "pre_sums": workspace("pre_grad", num_tokens, n),
        "grad_projected": workspace(
            "mapping_grad", num_tokens, halves, padded_logits, dtype=operand
        ),
        "stream_gain": workspace("mapping_grad", num_tokens),
        "logit_sums": workspace("mapping_grad", down["mapping_grad"], 2, num_logits),
        "phi_sums": workspace("phi_grad", num_ranges, num_logits, n * hidden),
        "norm_weight_sums": workspace("norm_grad", num_ranges, hidden),
        "overlap_sums": workspace("norm_grad", num_overlaps, num_tokens),
        "overlap": workspace("norm_grad", num_tokens),
        "mix_sums": workspace("mix_sum", num_splits, num_logits, num_tokens),
    }
