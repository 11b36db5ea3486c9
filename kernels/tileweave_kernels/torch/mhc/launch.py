"""Runs an mHC plan of any target, task by task, with one small PyTorch function for each step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from tileweave_kernels.common.host_loop import run_tasks
from tileweave_kernels.common.mhc import (
    MhcInputs,
    MhcOptions,
    MhcOutputs,
    MhcSaved,
    named_buffers,
)
from tileweave_kernels.torch.mhc import forward, mapping, parameter_grad, streams_grad
from tileweave_kernels.torch.mhc.state import State
from tileweave_plan import Direction, Plan, Task
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp, MhcSpec

type StepFunction = Callable[[State, slice, slice], None]

_ACCELERATOR_TOKEN_TILE = 2048
"""Off the CPU a tile's cost is in its launches, and only its temporaries limit its size."""


class TorchMhc:
    steps: ClassVar[Mapping[str, StepFunction]] = (
        forward.STEPS | mapping.STEPS | parameter_grad.STEPS | streams_grad.STEPS
    )

    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        if device.type != "cpu" and spec.token_tile is None:
            spec = replace(spec, token_tile=_ACCELERATOR_TOKEN_TILE)
        return plan_mhc(spec, direction, "cpu")

    def forward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        outputs: MhcOutputs,
        saved: MhcSaved,
    ) -> None:
        if saved.statistics is not None:
            saved.statistics.zero_()
        self.run(plan, State(plan.spec, options, named_buffers(inputs, saved, outputs)))

    def backward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        saved: MhcSaved,
        grad_outputs: MhcOutputs,
        grad_inputs: MhcInputs,
    ) -> None:
        state = State(plan.spec, options, named_buffers(inputs, saved, grad_outputs, grad_inputs))
        state.allocate_sums()
        self.run(plan, state)

    def run(self, plan: Plan[MhcSpec], state: State) -> None:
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
