"""The torch backend's mHC steps, in the order of an `ascend910b` plan."""

import torch

from tileweave_kernels.torch.mhc.launch import TorchMhc
from tileweave_plan import Direction, Plan
from tileweave_plan.ascend import plan_ascend_mhc
from tileweave_plan.mhc.graph import MhcSpec


class AscendMhc(TorchMhc):
    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        return plan_ascend_mhc(spec, direction)
