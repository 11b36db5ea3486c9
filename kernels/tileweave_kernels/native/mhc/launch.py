"""Binds a `native` mHC plan to the C++ workers."""

from typing import Any, cast

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcExecutable, MhcKernels, MhcOutputs, MhcSignature
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.native.workers import Function, rows
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp
from tileweave_plan.sizes import ceil_div


class NativeMhc(MhcKernels):
    def bind(self, signature: MhcSignature) -> MhcExecutable:
        spec, options, direction, device, dtypes, _ = signature
        plan = plan_mhc(spec, direction, "native")
        ops = {op.name: cast(MhcOp, op) for op in plan.ops}
        first, *_ = ops.values()
        by_phi = ops.get("phi_grad", first)
        n, hidden, logits = spec.num_streams, spec.hidden_size, spec.num_logits
        widths = dict.fromkeys(("residual", "streams", "phi"), n * hidden)
        widths |= {
            "output": hidden,
            "input": hidden,
            "residual_mix": n * n,
            "statistics": logits + 2,
        }
        operands = [
            rows(name, dtype, next((w for end, w in widths.items() if name.endswith(end)), n))
            for name, dtype in dtypes.items()
        ]
        # The workspace's buffers: the tokens that share a row, and its width.
        buffers: dict[str, Any] = {
            "grad_projected": (1, logits),
            "phi_sums": (by_phi.rows, logits * n * hidden),
            "alpha_sums": (first.rows, 3),
            "bias_sums": (first.rows, logits),
            "norm_weight_sums": (first.rows, hidden),
        }
        buffers = buffers if "grad_phi" in dtypes else {}
        operands += [rows(name, torch.float32, width) for name, (_, width) in buffers.items()]
        numbers: dict[str, Any] = options._asdict() | {"n": n, "hidden": hidden, "rows": first.rows}
        numbers |= {"phi_rows": by_phi.rows, "columns": by_phi.columns}
        fresh = MhcOutputs._fields if direction == "forward" else ("grad_residual", "workspace")
        function = Function("run_mhc", operands, numbers, plan, fresh)

        shapes: Shapes = {
            name: ((ceil_div(spec.num_tokens, tokens), width), torch.float32)
            for name, (tokens, width) in buffers.items()
        }
        workspace = Workspace(device, lambda _: shapes)

        def run(tensors: dict[str, Tensor], num_tokens: int) -> None:
            placement = workspace.allocate(spec.num_tokens, tensors)
            function(tensors, placement.addresses(tensors), num_tokens)

        return run
