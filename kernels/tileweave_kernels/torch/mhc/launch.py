"""Runs an mHC plan of any target, task by task, with one small PyTorch function for each step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.mhc import MhcExecutable, MhcKernels, MhcSignature
from tileweave_kernels.torch.mhc import forward, mapping, parameter_grad, streams_grad
from tileweave_kernels.torch.mhc.buffers import MhcBuffers
from tileweave_plan import Direction, Plan, Task
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp, MhcSpec

type StepFunction = Callable[[MhcBuffers, slice, slice], None]

_ACCELERATOR_TOKEN_TILE = 2048
"""Off the CPU a tile's cost is in its launches, and only its temporaries limit its size."""


class TorchMhc(MhcKernels):
    steps: ClassVar[Mapping[str, StepFunction]] = (
        forward.STEPS | mapping.STEPS | parameter_grad.STEPS | streams_grad.STEPS
    )

    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        if device.type != "cpu" and spec.token_tile is None:
            spec = replace(spec, token_tile=_ACCELERATOR_TOKEN_TILE)
        return plan_mhc(spec, direction, "cpu")

    def bind(self, signature: MhcSignature) -> MhcExecutable:
        plan = self.plan(signature.spec, signature.direction, signature.device)

        def run(tensors: dict[str, Tensor], num_tokens: int) -> None:
            self.run(plan, MhcBuffers(plan, signature.options, tensors, num_tokens))

        return run

    def run(self, plan: Plan[MhcSpec], state: MhcBuffers) -> None:
        """Runs the tasks that hold tokens. Partial sums are added up in the order they run in."""
        ops = {op.name: op for op in plan.ops if isinstance(op, MhcOp)}
        num_tokens = len(state.residual)

        def run(task: Task) -> None:
            op, tile = ops.get(task.op), task.tile
            if op and tile.row * (height := op.rows or num_tokens) < num_tokens:
                rows = slice(tile.row * height, (tile.row + 1) * height)
                columns = slice(tile.column * op.columns, (tile.column + 1) * op.columns)
                # phi is read as it is stored, and `norm_grad` adds into `overlap` itself.
                for step in (s for s in op.steps if s not in ("pack_phi", "overlap_sum")):
                    self.steps[step](state, rows, columns)

        run_tasks(plan, run, state.residual.device)
