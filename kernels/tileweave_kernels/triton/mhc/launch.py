"""Binds an `sm90` plan: one launch for each op, with a program for each task that holds tokens.

Stream order stands in for the plan's events. A kernel's parameters are bound by name: to a constant
of the plan, to a size of the call, or else to a buffer of the pass.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from triton import next_power_of_2

from tileweave_kernels.common.mhc import MhcExecutable, MhcKernels, MhcSignature
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.triton.launcher import Kernel, Launches, Pointer, Size
from tileweave_kernels.triton.mhc.configs import config_of
from tileweave_kernels.triton.offline import SHARED_MEMORY, gpu_of
from tileweave_kernels.triton.tile_table import mhc_run
from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc import plan_mhc
from tileweave_plan.mhc.graph import MhcOp, MhcSpec
from tileweave_plan.sizes import ceil_div

_MOST_STREAMS = 8


class TritonMhc(MhcKernels):
    def lacks(self, spec: MhcSpec, device: torch.device) -> str | None:
        if spec.num_streams <= _MOST_STREAMS:
            return None
        return (
            f"{spec.num_streams} streams, and takes at most {_MOST_STREAMS}; pass backend='torch'"
        )

    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        if mhc_run(gpu_of(device).arch) > 64:  # A tile holds as many values.
            spec = replace(spec, token_tile=min(spec.token_tile or 32, 32))
        return plan_mhc(spec, direction, "sm90")

    def bind(self, signature: MhcSignature) -> MhcExecutable:
        plan = self.plan(signature.spec, signature.direction, signature.device)
        return TritonMhcExecutable(plan, signature)


class TritonMhcExecutable:
    def __init__(self, plan: Plan[MhcSpec], signature: MhcSignature) -> None:
        spec, self.ops = plan.spec, cast(tuple[MhcOp, ...], plan.ops)
        self.spec, self.steps = spec, {step for op in self.ops for step in op.steps}
        self.across = Counter({op.name: ceil_div(spec.hidden_size, op.columns) for op in self.ops})
        self.constants = signature.options._asdict() | {
            "num_splits": self.across["streams"] + self.across["streams_grad"],
            "N": spec.num_streams,
            "H": spec.hidden_size,
            "K": spec.num_logits,
            "K_BLOCK": max(next_power_of_2(spec.num_logits), 16),
            "SHIFTED": spec.shifted,
            "NUM_OVERLAPS": self.across["parameter_grad"],
            "NUM_ITERS": signature.options.num_iters,
            "EPS_INSIDE_SQRT": signature.options.eps_inside_sqrt,
        }
        self.sizes = lru_cache(PLANS_KEPT)(self._sizes)
        self.workspace = Workspace(signature.device, self._shapes)
        pointers = {name: Pointer(name) for name in (*signature.dtypes, *self._shapes(1))}
        known = {"packed_phi": pointers.get("phi")} | pointers | self.constants
        known |= {name: Size(name) for name in self.sizes(1)}
        arch = gpu_of(signature.device).arch
        self.launches = Launches(
            [self._kernel(op, known, arch) for op in self.ops], signature.device
        )

    def __call__(self, tensors: dict[str, Tensor], num_tokens: int) -> None:
        placement = self.workspace.allocate(num_tokens, tensors)
        self.launches.start(tensors, self.sizes(num_tokens), placement)

    def _kernel(self, op: MhcOp, known: dict[str, Any], arch: int) -> Kernel:
        shared_bytes = SHARED_MEMORY.get(arch, min(SHARED_MEMORY.values()))
        config, rows = config_of(op, self.spec, shared_bytes, mhc_run(arch)), op.rows or 0
        known = known | {
            "ROWS": rows,
            "COLUMNS": op.columns,
            "BLOCK": config.block,
            "STAGES": config.stages,
            "GROUP": config.group,
            "RUN": rows * config.block // (32 * config.warps),
            "split_blocks": op.columns // config.block,
            "range_blocks": rows // config.block,
        }
        arguments = tuple(map(known.get, config.kernel.arg_names))
        return Kernel(
            config.kernel, Size(f"{op.name} tasks"), arguments, {"num_warps": config.warps}
        )

    def _sizes(self, num_tokens: int) -> dict[str, int]:
        down = Counter({op.name: ceil_div(num_tokens, op.rows or num_tokens) for op in self.ops})
        return {f"{name} tasks": count * self.across[name] for name, count in down.items()} | {
            "num_tokens": num_tokens,
            "num_ranges": down["parameter_grad"],
            "num_logit_sums": down["mapping_grad"],
        }

    def _shapes(self, num_tokens: int) -> Shapes:
        """Of the buffers that the plan's steps write."""
        spec, sizes, fp32 = self.spec, self.sizes(num_tokens) | self.constants, torch.float32
        n, hidden, num_logits = spec.num_streams, spec.hidden_size, spec.num_logits
        halves, operand = (2, torch.bfloat16) if spec.dtype == "bfloat16" else (1, fp32)
        num_splits, num_ranges = sizes["num_splits"], sizes["num_ranges"]
        buffers = {
            "packed_phi": ("pack_phi", (halves, num_logits, n * hidden), operand),
            "projection_sums": ("projection", (num_splits, num_tokens, num_logits + 1), fp32),
            "pre_sums": ("pre_grad", (num_tokens, n), fp32),
            "grad_projected": ("mapping_grad", (num_tokens, halves, sizes["K_BLOCK"]), operand),
            "stream_gain": ("mapping_grad", (num_tokens,), fp32),
            "logit_sums": ("mapping_grad", (sizes["num_logit_sums"], 2, num_logits), fp32),
            "phi_sums": ("phi_grad", (num_ranges, num_logits, n * hidden), fp32),
            "norm_weight_sums": ("norm_grad", (num_ranges, hidden), fp32),
            "overlap_sums": ("norm_grad", (sizes["NUM_OVERLAPS"], num_tokens), fp32),
            "overlap": ("overlap_sum", (num_tokens,), fp32),
            "mix_sums": ("mix_sum", (num_splits, num_logits, num_tokens), fp32),
        }
        return {
            n: (shape, dtype) for n, (step, shape, dtype) in buffers.items() if step in self.steps
        }
