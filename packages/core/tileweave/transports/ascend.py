"""A call on an `ascend910b` plan, whose own tasks move the rows through the process group."""

from dataclasses import dataclass, field

from torch import Tensor

from tileweave.transports.options import GroupOptions
from tileweave.transports.session import Session
from tileweave_kernels.ep_interface import Operands
from tileweave_kernels.moe_interface import WeightGrads
from tileweave_kernels.torch.ascend.moe import AscendKernels, BoundPlans, Kept, RoutedInputs
from tileweave_kernels.torch.ascend.routes import Routes


@dataclass
class AscendExchange:
    """One call's forward and backward."""

    options: GroupOptions
    kernels: AscendKernels
    num_tokens: int
    """The most that any rank has."""
    plans: BoundPlans = field(init=False)

    def forward(
        self, session: Session, inputs: Operands, topk_ids: Tensor, keep: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns y and, if `keep`, what the backward needs."""
        x, weights, experts, limit = inputs
        group = self.options.group
        self.plans, routes = self.kernels.bind(topk_ids, experts, self.num_tokens, group)
        routed = RoutedInputs(weights, routes, experts, limit)
        kept = self.plans.forward(x, routed)
        return self.plans.output(kept, routed), [*routes, *kept] if keep else []

    def backward(
        self,
        session: Session,
        inputs: Operands,
        saved: list[Tensor],
        weight_grads: WeightGrads | None,
    ) -> tuple[Tensor, Tensor]:
        dy, weights, experts, limit = inputs
        routes, kept = saved[: len(Routes._fields)], saved[len(Routes._fields) :]
        routed = RoutedInputs(weights, Routes(*routes), experts, limit)
        return self.plans.backward(dy, Kept(*kept), routed, weight_grads)
