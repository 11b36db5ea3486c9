"""The expert FFN on an Ascend device: a plan's launches on a compute and a communication stream."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from tileweave_kernels.host_loop import run_tasks
from tileweave_kernels.npu import operators
from tileweave_kernels.npu.moe.matmuls import State
from tileweave_kernels.npu.moe.plans import AscendKernels
from tileweave_plan import Op, Task
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.ascend.launches import launches_of
from tileweave_plan.cache import ceil_div

_NUM_WAVES = 4
"""Between ranks, experts go in this many waves, so that one travels while another computes."""


@cache
def _communication_stream(device: torch.device) -> Any:
    return torch_npu.npu.Stream(device)


class NpuMoe(AscendKernels):
    def fit(self, spec: AscendMoe, device: torch.device) -> AscendMoe:
        """The operators tile their own work, so a task takes all that one source sends."""
        return replace(spec, num_cube_cores=operators.num_cube_cores(device), split=spec.num_tokens)

    def run(self, state: State) -> None:
        """Buffers come from the compute stream's pool. `terminate` makes that stream wait for the
        other, so none can be handed out again while it still travels."""
        spec, device = state.plan.spec, state.experts.down.device
        wave = ceil_div(spec.num_local_experts, _NUM_WAVES if spec.ep > 1 else 1)
        compute, communication = torch_npu.npu.current_stream(device), _communication_stream(device)
        communication.wait_stream(compute)
        plan = launches_of(state.plan, wave := min(wave, operators.MOST_GROUPS))
        ops = {op.name: op for op in plan.ops}
        streams = {op.name: communication if op.unit == "link" else compute for op in plan.ops}
        ended: dict[int, Any] = {}

        def launch(task: Task) -> None:
            op, first = ops[task.op], task.tile.expert
            if op.writes and op.name not in state.skipped:
                experts = range(first, min(first + wave, spec.num_local_experts))
                with torch_npu.npu.stream(streams[op.name]):
                    _LAUNCHERS[op.unit](state, op, experts)
            ended[task.signals[0]] = streams[op.name].record_event()

        run_tasks(plan, launch, device, lambda task, e: streams[task.op].wait_event(ended[e]))


def _exchange(state: State, op: Op, experts: range) -> None:
    """One all-to-all for each expert leaves the rows in the order that the matmuls want."""
    for expert in experts:
        read, written = state.traffic.segments(op.name, expert)
        leaving = state.buffers[op.reads[0]][read[0] : read[-1]]
        arriving = state.buffers[op.writes[0]][written[0] : written[-1]]
        if state.group is None:
            arriving.copy_(leaving)
        else:
            ins, outs = ([b - a for a, b in pairwise(ends)] for ends in (written, read))
            dist.all_to_all_single(arriving, leaving, ins, outs, state.group)


def _matmul(state: State, op: Op, experts: range) -> None:
    columns = (0, state.plan.spec.width(op.writes[0]))
    if op.name in ("w1_grad", "w2_grad"):
        # Grouping along the summed axis is not documented for these devices.
        for expert in experts:
            state.weight_grad(op, expert, columns)
        return
    rows, wave = state.traffic.rows_of(experts), slice(experts.start, experts.stop)
    for product in state.products(op, columns):
        left, right, out = product.left[rows], product.right[wave], product.out[rows]
        if len(left) and operators.can_group(left, right):
            result = operators.grouped_matmul(left, right, state.expert_counts[wave])
            (out.add_ if product.accumulate else out.copy_)(result)
            continue
        for expert in experts:
            own = state.traffic.rows_of(range(expert, expert + 1))
            if own.start < own.stop:
                product.run(expert, own)


def _activate(state: State, op: Op, experts: range) -> None:
    rows = state.traffic.rows_of(experts)
    if rows.start < rows.stop:
        operator: Any = operators.activate if op.name == "swiglu" else operators.activation_grad
        inputs = (state.buffers[name][rows] for name in op.reads)
        state.buffers[op.writes[0]][rows] = operator(*inputs, state.activation)


_LAUNCHERS = {"link": _exchange, "cube": _matmul, "vector": _activate}
