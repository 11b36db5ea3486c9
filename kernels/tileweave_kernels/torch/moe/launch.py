"""Runs a MoE plan as its rank's only worker, task after task."""

import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.host_signals import HostSignals
from tileweave_kernels.common.link import Place
from tileweave_kernels.common.moe import Launch, MoeProgram
from tileweave_kernels.common.moe_executable import Pass, Program
from tileweave_kernels.common.sorted_rows import SortedRows
from tileweave_kernels.torch.moe import links, matmuls, movement
from tileweave_kernels.torch.moe.casts import cast_weights
from tileweave_kernels.torch.moe.routing import build_routing, routing_of_sorted, routing_size
from tileweave_kernels.torch.moe.state import State
from tileweave_plan import Task
from tileweave_plan.moe import MoeSpec, cpu_split
from tileweave_plan.moe.graph import ROW_MATMULS


class TorchMoeProgram(Program):
    """On one rank any split will do, so the plans of the `sm90` target run here too."""

    def route(self, topk_ids: Tensor) -> Tensor:
        return build_routing(topk_ids, self.num_ranks * self.spec.num_experts)

    def route_sorted(self, rows: SortedRows) -> Tensor:
        return routing_of_sorted(rows)

    def run(self, job: Pass) -> Tensor | None:
        if not self.spec.fp8:
            return self._run(job)
        if any(op.name in ROW_MATMULS for op in job.plan.ops):
            job = job._replace(experts=cast_weights(job.experts, job.activation.halves))
        with torch.autocast(job.routing.device.type, enabled=False):
            return self._run(job)

    def _run(self, job: Pass) -> Tensor | None:
        state = State(job, self.rows_per_expert(job).tolist())
        signals = job.link and HostSignals(job.plan, job.link)
        functions = matmuls.TASKS | (links.TASKS if job.link else movement.TASKS)

        def run(task: Task) -> None:
            if state.ops[task.op].writes:
                functions[task.op](state, state.ops[task.op], task.tile)
            if signals:
                signals.give(task)

        wait = signals.wait if signals else None
        times = run_tasks(job.plan, run, job.routing.device, wait, bool(observe.observers))
        if signals:
            signals.reset()
        return times


class TorchMoe:
    counts_on_device = False
    routing_size = staticmethod(routing_size)
    sum_routes = staticmethod(movement.sum_routes)

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        return TorchMoeProgram(spec, cpu_split(spec))

    def linked_program(
        self, spec: MoeSpec, device: torch.device, place: Place, launch: Launch
    ) -> Program:
        return TorchMoeProgram(spec, cpu_split(spec), place)
