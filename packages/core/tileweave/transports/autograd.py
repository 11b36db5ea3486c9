"""`mega_moe` over several ranks, as one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.first_order import first_order
from tileweave.moe.call import MoeCall
from tileweave.transports.agreement import agree
from tileweave.transports.opening import open_exchange, refusing
from tileweave.transports.options import GroupOptions
from tileweave.transports.session import session_for
from tileweave_kernels import observe
from tileweave_kernels.ep_interface import Operands
from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_kernels.status import raise_deferred


def parallel_moe(x: Tensor, check: Callable[[], MoeCall], options: GroupOptions) -> Tensor:
    """y for the call that `check` returns. If that raises on one rank, all ranks raise."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; pass a tensor")
    session = session_for(options.group, x.device, options.timeout)
    with session.in_step(), refusing(session, options.timeout):
        call = check()
    leaves = (call.x, call.topk_weights, *call.experts)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves)
    return _ParallelMoe.apply(call, options, keep, *leaves)


class _ParallelMoe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: MoeCall, options: GroupOptions, keep: bool, *_: Tensor) -> Tensor:
        session = session_for(options.group, call.x.device, options.timeout)
        experts = Experts.from_tensors(call.experts, call.options.layout)
        ids, weights = call.topk_ids.contiguous(), call.topk_weights.float().contiguous()
        inputs = Operands(call.x.contiguous(), weights, experts, call.options.swiglu_limit)
        with session.in_step(), observe.experts_from(session.rank * len(experts.down)):
            ctx.exchange, terms = open_exchange(session, call, options)
            session.num_calls += 1
            y, saved = ctx.exchange.forward(session, inputs, ids, keep)
        ctx.terms = terms._replace(step=f"backward of call {session.num_calls}")
        ctx.layout, ctx.num_experts = call.options.layout, len(call.experts)
        # Other microbatches add to these between our two passes, which a saved tensor would forbid.
        ctx.main_grads = call.main_grads
        ctx.save_for_backward(call.topk_weights, *call.experts, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weights, *tensors = ctx.saved_tensors
        experts, saved = tensors[: ctx.num_experts], tensors[ctx.num_experts :]
        fresh, weight_grads = [], None
        if any(ctx.needs_input_grad[-ctx.num_experts :]) and not ctx.main_grads:
            fresh = [torch.empty_like(weight) for weight in experts]
        if into := ctx.main_grads or fresh:
            weight_grads = WeightGrads(Experts.from_tensors(into, ctx.layout), not fresh)
        views, limit = Experts.from_tensors(experts, ctx.layout), ctx.terms.swiglu_limit
        inputs = Operands(dy.contiguous(), weights.float().contiguous(), views, limit)

        options = ctx.exchange.options
        session = session_for(options.group, dy.device, options.timeout)
        first_expert = session.rank * len(views.down)
        with torch.no_grad(), session.in_step(), observe.experts_from(first_expert):
            with refusing(session, options.timeout):
                raise_deferred()
            agree(session.mailbox, ctx.terms, [0], options.timeout)
            dx, dweights = ctx.exchange.backward(session, inputs, saved, weight_grads)
        expert_grads: Sequence[Tensor | None] = fresh or [None] * ctx.num_experts
        grads = (dx, dweights.to(weights.dtype), *expert_grads)
        return None, None, None, *first_order("mega_moe", grads, (dy, weights, *experts))
