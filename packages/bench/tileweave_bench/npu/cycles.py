"""`tileweave bench cycles`: the Ascend kernels' tasks in PTO-ISA's cost model, beside the planner's
estimate. The shapes are the defaults of `tileweave plan`. Nothing here is measured."""

import argparse
import sys
from collections.abc import Iterator
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch

from tileweave_bench.harness.report import markdown
from tileweave_kernels.common.compiled import NotBuiltError
from tileweave_kernels.common.mhc import MhcOptions
from tileweave_kernels.npu.megakernel.launches import Launch, Peers
from tileweave_kernels.npu.megakernel.simulator import Cycles, model, new_failure_record
from tileweave_kernels.npu.mhc.kernel_pass import MhcPass
from tileweave_kernels.npu.moe.kernel_pass import MoePass, window_fields
from tileweave_plan import Plan
from tileweave_plan.ascend import AscendMoe, plan_ascend_mhc, plan_ascend_moe
from tileweave_plan.geometry import geometry_of
from tileweave_plan.mhc.graph import MhcSpec
from tileweave_plan.simulate import simulate
from tileweave_recipes.compose import find_hardware

_CYCLES_PER_SECOND = 1.85e9
"""The clock that the cost model assumes."""
_CPU, _BF16, _FP32 = torch.device("cpu"), torch.bfloat16, torch.float32


class TaskCycles(NamedTuple):
    plan: Plan[Any]
    op: str
    modelled: Cycles
    planned: float


def main(argv: list[str]) -> None:
    argparse.ArgumentParser("tileweave bench cycles", description=__doc__).parse_args(argv)
    try:
        table = format_table([*default_tasks()])
    except NotBuiltError as error:
        sys.exit(f"tileweave bench cycles: {error}")
    print("Thousands of cycles for one task, all modelled and none measured:", table, sep="\n\n")


def default_tasks() -> Iterator[TaskCycles]:
    """Of each op, a task with the most work, under even routing."""
    moe, hardware = AscendMoe(), find_hardware("ascend-a3")
    mhc = MhcSpec(moe.num_tokens, moe.hidden_size, token_tile=moe.split)
    launches = [_moe_launch(plan_ascend_moe(moe, d)) for d in ("forward", "backward")]
    launches += [_mhc_launch(plan_ascend_mhc(mhc, d)) for d in ("forward", "backward")]
    for launch in launches:
        plan = launch.table.plan
        spans, geometry = simulate(plan, hardware, traced=[0]).spans, geometry_of(plan)
        for op in plan.ops[:-1]:
            work = {span: geometry.work(span.task).operations for span in spans}
            most = max(operations for span, operations in work.items() if span.task.op == op.name)
            alike = [span for span in spans if (span.task.op, work[span]) == (op.name, most)]
            seconds = mean(span.end - span.start for span in alike)
            modelled = model(launch, plan.tasks.index(alike[0].task))
            yield TaskCycles(plan, op.name, modelled, seconds * _CYCLES_PER_SECOND)


def format_table(tasks: list[TaskCycles]) -> str:
    return markdown(
        {
            "Pass": f"{plan.block} {plan.direction}",
            "Op": op,
            "Cost model": modelled.task / 1e3,
            "Its busiest pipe": modelled.busiest_pipe / 1e3,
            "Sum of its pipes": modelled.all_pipes / 1e3,
            "Planner": planned / 1e3,
        }
        for plan, op, modelled, planned in tasks
    )


def _moe_launch(plan: Plan[AscendMoe]) -> Launch:
    """The cost model moves no data, so the tensors' pages are never touched."""
    spec, hidden, width = plan.spec, plan.spec.hidden_size, plan.spec.intermediate_size
    local, rows = spec.num_local_experts, spec.num_tokens * spec.top_k
    tensors = {n: torch.empty(rows, spec.width(n), dtype=_BF16) for n in ("x_rows", "z", "a")}
    tensors |= dict.fromkeys(("x", "dy"), tensors["x_rows"])
    for name, shape in (("w1", (hidden, 2 * width)), ("w2", (width, hidden))):
        tensors[name] = tensors[f"d{name}"] = torch.empty(local, *shape, dtype=_BF16).mT
    fields = window_fields(hidden, local, spec.ep, rows, rows)
    window = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in fields.items()}
    tensors["offsets"] = torch.zeros(spec.ep, dtype=torch.int64)
    peers = Peers(window["counters"], window["arrivals"], tensors["offsets"], 1, 1)
    counts = np.full((spec.ep, local, spec.ep), rows // spec.num_experts)
    return MoePass(plan, _CPU).launch(tensors, counts, new_failure_record(), window, peers)


def _mhc_launch(plan: Plan[MhcSpec]) -> Launch:
    spec, tokens, n = plan.spec, plan.spec.num_tokens, plan.spec.num_streams
    logits, hidden = spec.num_logits, spec.hidden_size
    shapes = {
        "previous_output block_input": (tokens, hidden, _BF16),
        "residual new_residual streams": (tokens, n * hidden, _BF16),
        "pre pre_mix post_mix previous_post_mix": (tokens, n, _FP32),
        "residual_mix previous_residual_mix": (tokens, n * n, _FP32),
        "statistics": (tokens, logits + 2, _FP32),
        "phi": (logits, n * hidden, _FP32),
        "alpha": (1, 3, _FP32),
        "bias": (1, logits, _FP32),
        "norm_weight": (1, hidden, _BF16),
    }
    tensors = {
        prefix + name: torch.empty(rows, columns, dtype=dtype)
        for names, (rows, columns, dtype) in shapes.items()
        for name in names.split()
        for prefix in ("", "grad_")
    }
    return MhcPass(plan, _CPU, MhcOptions()).launch(tensors, tokens, new_failure_record())
