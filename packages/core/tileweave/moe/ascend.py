"""A call on an `ascend910b` plan, whose own tasks move the rows through the process group."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from tileweave.moe.run import Exchange, Operands
from tileweave_kernels.common.moe import Grads
from tileweave_kernels.npu.moe.plans import AscendKernels, Kept, RoutedInputs
from tileweave_kernels.npu.moe.routing import Routes


@dataclass
class AscendExchange(Exchange):
    group: dist.ProcessGroup
    kernels: AscendKernels
    most_tokens: int

    def forward(
        self, operands: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, Sequence[Tensor]]:
        x, weights, experts, _ = operands
        self.plans, routes = self.kernels.bind(topk_ids, experts, self.most_tokens, self.group)
        routed = RoutedInputs(weights, routes, experts, operands.spec(1))
        kept = self.plans.forward(x, routed)
        return self.plans.output(kept, routed), [*routes, *kept] if keep else []

    def backward(
        self, operands: Operands, saved: Sequence[Tensor], dy: Tensor, grads: Grads | None
    ) -> tuple[Tensor, Tensor]:
        _, weights, experts, _ = operands
        row_token, route_row, expert_counts, *kept = saved
        routes = Routes(row_token, route_row, expert_counts)
        routed = RoutedInputs(weights, routes, experts, operands.spec(1))
        return self.plans.backward(dy, Kept(*kept), routed, grads)
