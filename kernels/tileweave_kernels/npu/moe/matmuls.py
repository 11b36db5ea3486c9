"""The tensors of one pass over an `ascend910b` MoE plan, and the arithmetic of its ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_kernels.npu.moe.routing import Traffic
from tileweave_kernels.torch.moe.matmuls import weight_grad
from tileweave_plan import Op, Plan
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.moe import Activation


class Product(NamedTuple):
    """out = left · right[expert], or out += that. A (gate, up) pair makes an op two of these."""

    left: Tensor
    right: Tensor
    out: Tensor
    accumulate: bool

    def run(self, expert: int, rows: slice) -> None:
        if self.accumulate:
            self.out[rows].addmm_(self.left[rows], self.right[expert])
        else:
            torch.mm(self.left[rows], self.right[expert], out=self.out[rows])


@dataclass(frozen=True)
class State:
    plan: Plan[AscendMoe]
    buffers: dict[str, Tensor]
    """Under the plan's names, with only the rows that exist."""
    experts: Experts
    activation: Activation
    traffic: Traffic
    expert_counts: Tensor
    group: dist.ProcessGroup | None
    weight_grads: WeightGrads | None = None
    skipped: tuple[str, ...] = ()
    """Ops whose results are already there, or not wanted. Their tasks only signal."""

    def products(self, op: Op, columns: tuple[int, int]) -> Iterator[Product]:
        """What gives `columns` of the output of a matmul by weights."""
        left, out = self.buffers[op.reads[0]], self.buffers[op.writes[0]]
        weights = self.experts.gate_up if op.reads[1] == "w1" else (self.experts.down,)
        if self.plan.direction == "forward":
            for weight, outputs in _outputs(weights, columns):
                yield Product(left, weight.mT, out[:, outputs], accumulate=False)
            return
        inputs = slice(*columns)
        for index, (weight, part) in enumerate(
            zip(weights, left.chunk(len(weights), 1), strict=True)
        ):
            yield Product(part, weight[:, :, inputs], out[:, inputs], accumulate=index > 0)

    def grads_of(self, op: Op, columns: tuple[int, int]) -> Iterator[tuple[Tensor, slice]]:
        """Where `columns` of a weight gradient go."""
        assert self.weight_grads is not None
        into = self.weight_grads.into
        return _outputs(into.gate_up if op.name == "w1_grad" else (into.down,), columns)

    def weight_grad(self, op: Op, expert: int, columns: tuple[int, int]) -> None:
        """An expert with no rows gets zeros, without an empty matmul."""
        assert self.weight_grads is not None
        rows = self.traffic.rows_of(range(expert, expert + 1))
        inputs, dout = (self.buffers[name][rows] for name in op.reads)
        for grad, outputs in self.grads_of(op, columns):
            weight_grad(dout[:, outputs], inputs, grad[expert], self.weight_grads.accumulate)


def _outputs(
    weights: tuple[Tensor, ...], columns: tuple[int, int]
) -> Iterator[tuple[Tensor, slice]]:
    """The part of each weight whose outputs fall in `columns`, and which columns those are."""
    for index, weight in enumerate(weights):
        first = index * weight.shape[1]
        start, stop = max(columns[0], first), min(columns[1], first + weight.shape[1])
        if start < stop:
            yield weight[:, start - first : stop - first], slice(start, stop)
