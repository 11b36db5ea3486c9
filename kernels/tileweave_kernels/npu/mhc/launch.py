"""The mHC boundary on an Ascend device: the `ascend910b` plan, a few launches for each step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import torch

from tileweave_kernels.common.mhc import MhcExecutable, MhcSignature
from tileweave_kernels.npu import operators
from tileweave_kernels.npu.megakernel import device as npu
from tileweave_kernels.npu.mhc import kernel_pass, megakernel
from tileweave_kernels.torch.mhc.buffers import MhcBuffers
from tileweave_kernels.torch.mhc.launch import StepFunction, TorchMhc
from tileweave_plan import Direction, Plan
from tileweave_plan.ascend import plan_ascend_mhc
from tileweave_plan.mhc.graph import MhcSpec

_TOKENS_A_CORE = 128
"""A launch occupies every core, so a task here stands for one tile on each cube core."""


def _rms_norm(state: MhcBuffers, rows: slice, columns: slice) -> None:
    results = operators.rms_norm(state.block_input[rows], state.norm_weight, state.options.norm_eps)
    state.block_input[rows], state.norm_scale[rows] = results


class NpuMhc(TorchMhc):
    steps: ClassVar[Mapping[str, StepFunction]] = {**TorchMhc.steps, "rms_norm": _rms_norm}

    def check_launch(self, spec: MhcSpec, device: torch.device, launch: str) -> None:
        if launch == "megakernel":
            npu.check(kernel_pass.lacks(spec), device)

    def bind(self, signature: MhcSignature) -> MhcExecutable:
        is_single = signature.launch == "megakernel"
        return megakernel.bind(signature) if is_single else super().bind(signature)

    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        cores = operators.num_cube_cores(device)
        spec = replace(spec, token_tile=spec.token_tile or _TOKENS_A_CORE * cores)
        return plan_ascend_mhc(spec, direction, cores)
