"""Runs an `sm90` plan: one launch for each op, in the plan's order, with a program for each task.

Stream order stands in for the plan's events, and tasks past the last token are not launched.
"""

from operator import getitem
from typing import Any

import torch

from tileweave_kernels.mhc_interface import (
    MhcInputs,
    MhcOptions,
    MhcOutputs,
    MhcSaved,
    named_buffers,
)
from tileweave_kernels.triton import interpreting
from tileweave_kernels.triton.mhc.binding import bind
from tileweave_kernels.triton.offline import compiling_only, gpu_of
from tileweave_plan import Direction, Plan
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc_graph import MhcSpec

_MOST_STREAMS = 8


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
    residual = buffers["residual"]
    device = residual.device
    if device.type == "meta" and not compiling_only():
        raise RuntimeError("meta tensors cannot be launched on; enter `compile_only` first")
    bound = bind(plan, options, len(residual), gpu_of(device).arch)
    # A flat optimizer buffer can leave these anywhere, and each place would get kernels of its own.
    for name in ("phi", "alpha", "bias", "norm_weight"):
        if buffers[name] is not None and buffers[name].data_ptr() % 16:
            buffers[name] = buffers[name].clone()
    # All that Triton specialises a kernel on, beyond what `bound` fixes.
    signature = tuple(x if x is None else (x.dtype, x.data_ptr() % 16) for x in buffers.values())
    buffers = buffers | bound.allocate(residual)
    if buffers["packed_phi"] is None:
        buffers["packed_phi"] = buffers["phi"]
    with torch.cuda.device_of(residual):
        # Triton's own look-up of a kernel takes longer than the small ones take to run.
        if runners := bound.runners.get((device, signature)):
            for launch, runner in zip(bound.launches, runners, strict=True):
                runner(*launch.arguments(buffers))
            return
        kernels = [
            launch.config.kernel[launch.grid](
                *launch.arguments(buffers), num_warps=launch.config.warps
            )
            for launch in bound.launches
        ]
        if residual.is_cuda and not interpreting():
            grids = (launch.grid for launch in bound.launches)
            bound.runners[device, signature] = list(map(getitem, kernels, grids))
