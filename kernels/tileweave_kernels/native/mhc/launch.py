"""Binds a `native` mHC plan to a call's tensors and starts the workers."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import (
    MhcInputs,
    MhcOptions,
    MhcOutputs,
    MhcSaved,
    named_buffers,
)
from tileweave_kernels.native.workers import run_plan
from tileweave_plan import Direction, Plan
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp, MhcSpec
from tileweave_plan.sizes import ceil_div


class NativeMhc:
    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        return plan_mhc(spec, direction, "native")

    def forward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        outputs: MhcOutputs,
        saved: MhcSaved,
    ) -> None:
        _run(plan, options, outputs._asdict(), named_buffers(inputs, saved, outputs))

    def backward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        saved: MhcSaved,
        grad_outputs: MhcOutputs,
        grad_inputs: MhcInputs,
    ) -> None:
        fresh = {"grad_residual": grad_inputs.residual}
        if inputs.phi is not None:
            spec, rows = plan.spec, cast(MhcOp, plan.ops[0]).rows or 1
            widths = {"phi": inputs.phi.numel(), "alpha": 3, "bias": spec.num_logits}
            for name, width in (widths | {"norm_weight": spec.hidden_size}).items():
                num_tasks = ceil_div(len(inputs.residual), rows)
                fresh[f"{name}_sums"] = inputs.phi.new_empty((num_tasks, width))
        _run(plan, options, fresh, named_buffers(inputs, saved, grad_outputs, grad_inputs))


def _run(
    plan: Plan[MhcSpec],
    options: MhcOptions,
    fresh: Mapping[str, Tensor | None],
    others: Mapping[str, Tensor | None],
) -> None:
    ops = cast(tuple[MhcOp, ...], plan.ops)
    numbers = options._asdict() | {"rows": ops[0].rows or 1, "columns": ops[-1].columns}
    run_plan(torch.ops.tileweave_native.mhc, plan, _present(fresh), _present(others), numbers)


def _present(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
