"""Runs an `sm90` plan: one launch for each op, in the plan's order, with a program for each task.

Stream order stands in for the plan's events, and tasks past the last token are not launched.
"""

from dataclasses import replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcInputs, MhcOptions, MhcOutputs, MhcSaved
from tileweave_kernels.triton.mhc.binding import Bound, bind
from tileweave_kernels.triton.offline import compiling_only, gpu_of
from tileweave_kernels.triton.relaunch import (
    ALIGNMENT,
    Launcher,
    direct_stream,
    on_device,
    through_triton,
)
from tileweave_kernels.triton.tile_table import mhc_run
from tileweave_plan import Direction, Plan
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcSpec

_MOST_STREAMS = 8
_PARAMETERS = range(MhcInputs._fields.index("phi"), len(MhcInputs._fields))


class TritonMhc:
    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        if spec.num_streams > _MOST_STREAMS:
            raise ValueError(
                f"residual has {spec.num_streams} streams, and backend 'triton' takes at most "
                f"{_MOST_STREAMS}; pass backend='torch'"
            )
        if mhc_run(gpu_of(device).arch) > 64:  # A tile holds as many values.
            spec = replace(spec, token_tile=min(spec.token_tile or 32, 32))
        return plan_mhc(spec, direction, "sm90")

    def forward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        outputs: MhcOutputs,
        saved: MhcSaved,
    ) -> None:
        _run(plan, options, inputs, (*saved, *outputs))

    def backward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        saved: MhcSaved,
        grad_outputs: MhcOutputs,
        grad_inputs: MhcInputs,
    ) -> None:
        _run(plan, options, inputs, (*saved, *grad_outputs, *grad_inputs))


def _run(
    plan: Plan[MhcSpec], options: MhcOptions, inputs: MhcInputs, others: tuple[Tensor | None, ...]
) -> None:
    residual = inputs.residual
    if residual.is_meta and not compiling_only():
        raise RuntimeError("meta tensors cannot be launched on; enter `compile_only` first")
    device, tensors = residual.device, [*inputs, *others]
    arch = gpu_of(device).arch
    bound = bind(plan, options, residual.shape[0], arch, mhc_run(arch))
    # A flat optimizer buffer can leave these anywhere, and each place would get kernels of its own.
    for index in _PARAMETERS:
        if (parameter := tensors[index]) is not None and parameter.data_ptr() % ALIGNMENT:
            tensors[index] = parameter.clone()
    memory = torch.empty(bound.workspaces.num_floats, dtype=torch.float32, device=device)
    addresses = [0 if x is None else x.data_ptr() for x in tensors]
    key = (device, *[x if x is None else x.dtype for x in tensors])
    with on_device(device):
        if gcd(ALIGNMENT, *addresses) < ALIGNMENT or (stream := direct_stream()) is None:
            _launch_all(bound, tensors, memory)
        elif (launchers := bound.launchers.get(key)) is None:
            bound.launchers[key] = [*map(Launcher, _launch_all(bound, tensors, memory))]
        else:
            first = memory.data_ptr()
            addresses += [first + offset for offset in bound.workspaces.offsets]
            for (_, _, grid, pick, sizes), launcher in zip(bound.launches, launchers, strict=True):
                launcher.start(grid[0], stream, pick(addresses) + sizes)


def _launch_all(bound: Bound, tensors: list[Tensor | None], memory: Tensor) -> list[Any]:
    buffers = tensors + bound.workspaces.views(memory)
    return [
        through_triton(config.kernel, grid, *pick(buffers), *sizes, num_warps=config.warps)
        for _, config, grid, pick, sizes in bound.launches
    ]
