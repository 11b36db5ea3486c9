"""The expert FFN on an Ascend device: a plan's launches on a compute and a communication stream."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.moe import LaunchMode
from tileweave_kernels.common.moe_program import MoeProgram
from tileweave_kernels.npu import operators
from tileweave_kernels.npu.megakernel import device as npu
from tileweave_kernels.npu.moe import megakernel
from tileweave_kernels.npu.moe.matmuls import AscendBuffers
from tileweave_kernels.npu.moe.plans import AscendKernels
from tileweave_plan import Op, Task
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.ascend.launches import launches_of
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import WEIGHT_GRADS
from tileweave_plan.sizes import ceil_div

_NUM_WAVES = 4
"""Between ranks, experts go in this many waves, so that one travels while another computes."""


@cache
def _communication_stream(device: torch.device) -> Any:
    return torch_npu.npu.Stream(device)


class NpuMoe(AscendKernels):
    def check_launch(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> None:
        if launch == "megakernel":
            npu.check(megakernel.lacks(spec), device)

    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        if launch == "megakernel":
            return megakernel.MegakernelProgram(spec)
        return super().program(spec, device, launch)

    def fit(self, spec: AscendMoe, device: torch.device) -> AscendMoe:
        """The operators tile their own work, so a task takes all that one source sends."""
        return replace(spec, num_cube_cores=operators.num_cube_cores(device), split=spec.num_tokens)

    def run(self, state: AscendBuffers) -> None:
        """Buffers come from the compute stream's pool. `terminate` makes that stream wait for the
        other, so none can be handed out again while it still travels."""
        spec, device = state.plan.spec, state.expert_counts.device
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


def _exchange(state: AscendBuffers, op: Op, experts: range) -> None:
    """One all-to-all. It wants the rows by peer, and both buffers keep them by expert."""
    read, written = state.traffic.segments(op.name, experts)
    leaving = state.buffers[op.reads[0]][read[0] : read[-1]]
    arriving = state.buffers[op.writes[0]][written[0] : written[-1]]
    if state.group is None:
        arriving.copy_(leaving)
        return
    outs, ins = (np.diff(bounds).reshape(len(experts), -1) for bounds in (read, written))
    sizes = (ins.sum(0).tolist(), outs.sum(0).tolist())
    if len(experts) == 1:
        dist.all_to_all_single(arriving, leaving, *sizes, state.group)
        return
    by_peer = torch.empty_like(arriving)
    dist.all_to_all_single(by_peer, torch.cat(_transposed(leaving, outs)), *sizes, state.group)
    torch.cat(_transposed(by_peer, ins.T), out=arriving)


def _transposed(rows: Tensor, lengths: np.ndarray) -> list[Tensor]:
    """`rows` is a matrix of segments with these lengths. Returns them column after column."""
    segments = rows.split(lengths.ravel().tolist())
    return [segments[index] for index in np.arange(lengths.size).reshape(lengths.shape).T.flat]


def _weight_grad(state: AscendBuffers, op: Op, experts: range) -> None:
    rows, wave = state.traffic.rows_of(experts), slice(experts.start, experts.stop)
    inputs, dout = (state.buffers[name][rows] for name in op.reads)
    counts, columns = state.expert_counts[wave], (0, dout.shape[1])
    if not any(state.grads_of(op, columns)):
        return
    if not operators.can_group_sums(dout, inputs, counts):
        for expert in experts:
            state.weight_grad(op, expert, columns)
        return
    result = operators.grouped_sums(dout, inputs, counts)
    for grad, outputs in state.grads_of(op, columns):
        (grad[wave].add_ if state.accumulate else grad[wave].copy_)(result[:, outputs])


def _matmul(state: AscendBuffers, op: Op, experts: range) -> None:
    (_weight_grad if op.name in WEIGHT_GRADS else _by_weights)(state, op, experts)
    for expert in () if state.shape.is_plain else experts:
        state.add_the_rest(op, expert, (0, state.plan.spec.width(op.writes[0])))


def _by_weights(state: AscendBuffers, op: Op, experts: range) -> None:
    columns = (0, state.plan.spec.width(op.writes[0]))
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


def _activate(state: AscendBuffers, op: Op, experts: range) -> None:
    rows = state.traffic.rows_of(experts)
    if rows.start < rows.stop:
        operator: Any = operators.activate if op.name == "swiglu" else operators.activation_grad
        inputs = (state.buffers[name][rows] for name in op.reads)
        state.buffers[op.writes[0]][rows] = operator(*inputs, state.shape.activation)


_LAUNCHERS = {"link": _exchange, "cube": _matmul, "vector": _activate}
