"""The tensors of one pass over an `ascend910b` MoE plan, and the arithmetic of its ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tileweave_kernels.common.moe import GRADS, parts_of
from tileweave_kernels.npu.moe.routing import Traffic
from tileweave_kernels.torch.moe.matmuls import weight_grad
from tileweave_plan import Op, Plan
from tileweave_plan.ascend import AscendMoe
from tileweave_plan.moe import MoeSpec
from tileweave_plan.moe.graph import WEIGHT_GRADS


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
class AscendBuffers:
    plan: Plan[AscendMoe]
    buffers: dict[str, Tensor]
    """Under the plan's names, with only the rows that exist; and the stacks and their gradients."""
    shape: MoeSpec
    """Says what the experts compute."""
    traffic: Traffic
    expert_counts: Tensor
    group: dist.ProcessGroup | None
    accumulate: bool
    skipped: tuple[str, ...]
    """Ops whose results are already there, or not wanted. Their tasks only signal."""

    def products(self, op: Op, columns: tuple[int, int]) -> Iterator[Product]:
        """What gives `columns` of the output of a matmul by weights."""
        left, out = self.buffers[op.reads[0]], self.buffers[op.writes[0]]
        weights = parts_of(self.buffers, op.reads[1])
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
        name = "d" + op.name.removesuffix("_grad")
        return _outputs(parts_of(self.buffers, name) if name in self.buffers else (), columns)

    def weight_grad(self, op: Op, expert: int, columns: tuple[int, int]) -> None:
        """An expert with no rows gets zeros, without an empty matmul."""
        rows = self.traffic.rows_of(range(expert, expert + 1))
        inputs, dout = (self.buffers[name][rows] for name in op.reads)
        for grad, outputs in self.grads_of(op, columns):
            weight_grad(dout[:, outputs], inputs, grad[expert], self.accumulate)

    def add_the_rest(self, op: Op, expert: int, columns: tuple[int, int]) -> None:
        """What biases and LoRA bring to `columns` of any matmul. The plan has no ops for them."""
        rows, part = self.traffic.rows_of(range(expert, expert + 1)), slice(*columns)
        number = op.name[1] if op.name in WEIGHT_GRADS else op.reads[1][1]
        addition = self.shape.gate_up if number == "1" else self.shape.down
        if op.name in WEIGHT_GRADS:
            self._added_grads(op, expert, rows, part, addition.scale)
        elif rows.start < rows.stop and (addition.bias or addition.rank):
            left, out = self.buffers[op.reads[0]][rows], self.buffers[op.writes[0]][rows, part]
            forward = self.plan.direction == "forward"
            if addition.rank:
                a, b = (self.buffers[f"lora_{name}{number}"][expert] for name in "ab")
                first, second = (a.T, b.T) if forward else (b, a)
                out.addmm_(left @ first, second[:, part], alpha=addition.scale)
            if addition.bias and forward:
                out += self.buffers[f"bias{number}"][expert, part].T

    def _added_grads(self, op: Op, expert: int, rows: slice, part: slice, scale: float) -> None:
        into = {name[1:]: tensor for name, tensor in self.buffers.items() if name in GRADS}
        accumulate = self.accumulate
        a, b, bias = (name + op.name[1] for name in ("lora_a", "lora_b", "bias"))
        inputs, dout = (self.buffers[name][rows] for name in op.reads)

        def low(values: Tensor, factor: Tensor) -> Tensor:
            return scale * (values @ factor) if len(values) else values

        if bias in into:
            ones = dout.new_ones((len(dout), 1))
            weight_grad(dout[:, part], ones, into[bias][expert, part], accumulate)
        if b in into:
            lowered = low(inputs, self.buffers[a][expert].T)
            weight_grad(dout[:, part], lowered, into[b][expert, part], accumulate)
        if a in into and part.start == 0 < part.stop:
            weight_grad(low(dout, self.buffers[b][expert]), inputs, into[a][expert], accumulate)


def _outputs(
    weights: tuple[Tensor, ...], columns: tuple[int, int]
) -> Iterator[tuple[Tensor, slice]]:
    """The part of each weight whose outputs fall in `columns`, and which columns those are."""
    for index, weight in enumerate(weights):
        first = index * weight.shape[1]
        start, stop = max(columns[0], first), min(columns[1], first + weight.shape[1])
        if start < stop:
            yield weight[:, start - first : stop - first], slice(start, stop)
