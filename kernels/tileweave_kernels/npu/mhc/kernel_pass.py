"""The arguments of the single-launch kernel for a pass over an `ascend910b` mHC plan."""

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcOptions
from tileweave_kernels.common.workspace import Shapes, Workspace
from tileweave_kernels.npu.megakernel.arguments import MOST_STRIDE, TYPES, Matrix, MhcArguments
from tileweave_kernels.npu.megakernel.launches import Launch, Table
from tileweave_plan import Plan
from tileweave_plan.mhc.graph import MhcOp, MhcSpec
from tileweave_plan.sizes import ceil_div

_MOST_STREAMS = 8
_GROUP_TOKENS = 64
_MATRICES = frozenset(name for name, kind in MhcArguments._fields_ if kind is Matrix)


def lacks(spec: MhcSpec) -> str | None:
    if spec.dtype != "bfloat16":
        return f"{spec.dtype}, only for bfloat16"
    if spec.num_streams > _MOST_STREAMS:
        return f"{spec.num_streams} streams, only for up to {_MOST_STREAMS}"
    if spec.num_streams * spec.hidden_size > MOST_STRIDE:
        return f"more than {MOST_STRIDE} values in a token's streams"
    return None


class MhcPass:
    def __init__(self, plan: Plan[MhcSpec], device: torch.device, options: MhcOptions) -> None:
        self.plan, self._options, self.table = plan, options, Table(plan, device, {})
        ops = [op for op in plan.ops if isinstance(op, MhcOp)]
        self._tile = next(op.rows for op in ops if op.rows)
        self._columns = next((op.columns for op in ops if not op.rows), 0)
        self._workspace = Workspace(device, self._shapes)

    def launch(self, tensors: dict[str, Tensor], num_tokens: int, failure: Tensor) -> Launch:
        """`tensors` are those of an `MhcExecutable`."""
        spec, options, tensors = self.plan.spec, self._options, {**tensors}
        n, hidden_size = spec.num_streams, spec.hidden_size
        matrices = {}
        for name in _MATRICES.intersection(tensors):
            tensor, stem = tensors[name], name.removeprefix("grad_")
            rows = {"phi": spec.num_logits, "alpha": 1, "bias": 1, "norm_weight": 1}
            stride = tensor.numel() // rows.get(stem, num_tokens)
            matrices[name] = Matrix(tensor.data_ptr(), stride, TYPES.index(tensor.dtype))
        placement = self._workspace.allocate(num_tokens, tensors)
        addresses = placement.addresses(tensors)
        for name, ((_, stride), dtype) in placement.shapes.items():
            matrices[name] = Matrix(addresses[name], stride, TYPES.index(dtype))
        block = MhcArguments(
            *(num_tokens, hidden_size, n, self._tile, self._columns, options.num_iters),
            *(spec.shifted, spec.opens, spec.closes, options.eps_inside_sqrt),
            *(options.hc_eps, options.norm_eps, options.projection_eps),
            *(1 / hidden_size, 1 / (n * hidden_size)),
            **matrices,
        )
        launch = self.table.launch(block, tensors, failure)
        return launch._replace(tensors=placement.views(launch.tensors))

    def _shapes(self, num_tokens: int) -> Shapes:
        spec, narrow, wide = self.plan.spec, torch.bfloat16, torch.float32
        logits, width = spec.num_logits, spec.num_streams * spec.hidden_size
        if spec.closes:
            return {}
        shapes: Shapes = {"packed_phi": ((2 * logits, width), narrow)}
        if self.plan.direction == "forward":
            return shapes | {"projected": ((num_tokens, 2 * logits), wide)}
        num_tasks = ceil_div(num_tokens, self._tile)
        num_groups = num_tasks * ceil_div(min(self._tile, num_tokens), _GROUP_TOKENS)
        num_divisors = (2 * self._options.num_iters - 1) * spec.num_streams
        return shapes | {
            "grad_projected": ((num_tokens, 2 * logits), narrow),
            "gains": ((num_tokens, 2), wide),
            "grad_streams": ((num_tokens, width), wide),
            "phi_sums": ((num_tasks * logits, width), wide),
            "logit_sums": ((num_groups, logits + 3), wide),
            "norm_weight_sums": ((num_groups, spec.hidden_size), wide),
            "divisors": ((2 * self.table.num_blocks * num_divisors, _GROUP_TOKENS), wide),
        }
