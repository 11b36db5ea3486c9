"""Binds a `native` mHC plan to the C++ workers."""

from typing import cast

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcExecutable, MhcKernels, MhcOutputs, MhcSignature
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.native.workers import Function, rows
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp


class NativeMhc(MhcKernels):
    def bind(self, signature: MhcSignature) -> MhcExecutable:
        spec, options, direction, device, dtypes = signature
        plan = plan_mhc(spec, direction, "native")
        first, last = (cast(MhcOp, plan.ops[index]) for index in (0, -1))
        n, hidden, logits, height = (
            spec.num_streams,
            spec.hidden_size,
            spec.num_logits,
            first.rows or 1,
        )
        widths = {"residual": n * hidden, "streams": n * hidden, "output": hidden, "input": hidden}
        widths |= {"residual_mix": n * n, "statistics": logits + 2}
        operands = [
            rows(name, dtype, next((w for end, w in widths.items() if name.endswith(end)), n))
            for name, dtype in dtypes.items()
        ]
        # Each task has a row of these, for its share of a parameter's gradient.
        sums = {"phi": logits * n * hidden, "alpha": 3, "bias": logits, "norm_weight": hidden}
        sums = {f"{name}_sums": width for name, width in sums.items() if "grad_phi" in dtypes}
        operands += [rows(name, torch.float32, width) for name, width in sums.items()]
        numbers = options._asdict() | {"n": n, "hidden": hidden}
        numbers |= {"rows": height, "columns": last.columns}
        fresh = MhcOutputs._fields if direction == "forward" else ("grad_residual", "workspace")
        function = Function("run_mhc", operands, numbers, plan, fresh)

        def shapes(num_tasks: int) -> Shapes:
            return {name: ((num_tasks, width), torch.float32) for name, width in sums.items()}

        workspace = Workspace(device, shapes)

        def run(tensors: dict[str, Tensor], num_tokens: int) -> None:
            placement = workspace.allocate(-(-num_tokens // height), tensors)
            function(tensors, placement.addresses(tensors), num_tokens)

        return run
