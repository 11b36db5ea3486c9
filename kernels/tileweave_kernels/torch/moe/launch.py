"""Runs a MoE plan as its rank's only worker, task after task."""

import torch
from torch import Tensor

from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.host_signals import HostSignals
from tileweave_kernels.common.link import Link
from tileweave_kernels.common.moe import Executable, LaunchMode, PassSignature, Tensors
from tileweave_kernels.common.moe_program import MoeKernels, MoeProgram, PlanExecutable
from tileweave_kernels.common.workspace import Placement
from tileweave_kernels.torch.moe import links, matmuls, movement
from tileweave_kernels.torch.moe.buffers import MoeBuffers
from tileweave_kernels.torch.moe.casts import cast_weights
from tileweave_plan import Task
from tileweave_plan.moe import MoeSpec, MoeSplit, cpu_split


class TorchMoe(MoeKernels):
    def program(self, spec: MoeSpec, device: torch.device, launch: LaunchMode) -> MoeProgram:
        return TorchMoeProgram(spec, cpu_split(spec))


class TorchMoeProgram(MoeProgram):
    """On one rank any split will do, so the plans of the `sm90` target run here too."""

    def __init__(self, spec: MoeSpec, split: MoeSplit) -> None:
        super().__init__(spec)
        self.split = split

    def bind(self, signature: PassSignature) -> Executable:
        return TorchMoeExecutable(self.spec, self.split, signature)

    def transports(self, device: torch.device) -> tuple[str, ...]:
        return ("push", "pull") if device.type == "cpu" and self.split.block_rows is None else ()


class TorchMoeExecutable(PlanExecutable):
    def launch(self, tensors: Tensors, placement: Placement, link: Link | None) -> Tensor | None:
        tensors, signature = placement.views(tensors), self.signature
        if self.spec.fp8 and signature.part != "wgrad":
            tensors = cast_weights(tensors, self.spec.activation.halves)
        rows_per_expert = self.rows_per_expert(tensors).tolist()
        state = MoeBuffers(self.plan, tensors, rows_per_expert, signature.accumulate, link)
        signals = link and HostSignals(self.plan, link)
        functions = matmuls.TASKS | (links.TASKS if link else movement.TASKS)

        def run(task: Task) -> None:
            if state.ops[task.op].writes:
                functions[task.op](state, state.ops[task.op], task.tile)
            if signals:
                signals.give(task)

        wait = signals.wait if signals else None
        times = run_tasks(self.plan, run, signature.device, wait, bool(signature.observed))
        if signals:
            signals.reset()
        return times
