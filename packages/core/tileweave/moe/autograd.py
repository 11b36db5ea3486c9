"""The MoE as one autograd node, on one rank or several."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.machinery import first_order, is_traced, no_grad
from tileweave.moe.checks import MoeCall, MoeOptions
from tileweave.moe.ops import moe_backward, moe_forward
from tileweave.moe.run import ONE_RANK, Exchange, new_grads, run_backward, run_forward


def moe(call: MoeCall, exchange: Exchange = ONE_RANK) -> Tensor:
    leaves = (call.x, call.topk_weights, *call.experts)
    keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves)
    if exchange is ONE_RANK and is_traced(*leaves):
        tensors = (call.x, call.topk_ids, call.topk_weights, call.experts, call.main_grads)
        return moe_forward(*tensors, keep, *call.options.flat())[0]
    return _Moe.apply(call, exchange, keep, *leaves)


class _Moe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: MoeCall, exchange: Exchange, keep: bool, *_: Tensor) -> Tensor:
        tensors = (call.x, call.topk_ids, call.topk_weights, call.experts)
        with exchange.turn():
            y, saved = run_forward(exchange, *tensors, keep, call.options)
        _save(ctx, call, exchange, saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, dy)


def _save(ctx: Any, call: MoeCall, exchange: Exchange, saved: Sequence[Tensor]) -> None:
    ctx.save_for_backward(call.x, call.topk_weights, *call.experts, *saved)
    ctx.exchange, ctx.options, ctx.num_stacks = exchange, call.options, len(call.experts)
    # Other microbatches add to these between our two passes, which a saved tensor would forbid.
    ctx.main_grads = call.main_grads
    ctx.trained = call.trained()


def _gradients(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
    """Of x, `topk_weights` and each weight tensor."""
    exchange, options = ctx.exchange, ctx.options
    try:
        x, topk_weights, *tensors = ctx.saved_tensors  # A checkpoint runs its forwards again here.
    except Exception:
        with exchange.turn():
            raise
    experts, saved = tensors[: ctx.num_stacks], tensors[ctx.num_stacks :]
    with no_grad(), exchange.turn():
        dy = torch.zeros_like(x) if dy is None else dy
        fresh = [] if ctx.main_grads else new_grads(experts, ctx.trained)
        stacks = (experts, ctx.main_grads or fresh, bool(ctx.main_grads))
        if exchange is ONE_RANK and is_traced(dy, x):
            dx, dweights = moe_backward(dy, x, topk_weights, *saved, *stacks, *options.flat())
        else:
            dx, dweights = run_backward(exchange, dy, x, topk_weights, saved, *stacks, options)
    expert_grads = [g if g.dim() > 1 else None for g in fresh] or [None] * len(experts)
    sources = (dy, x, topk_weights, *experts)
    return first_order(options.names.call, (dx, dweights, *expert_grads), sources)


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, topk_ids, topk_weights, experts, main_grads, _, *values), (_, *saved) = inputs, output
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)
    call = MoeCall(x, topk_ids, topk_weights, experts, main_grads, MoeOptions.from_flat(*values))
    _save(ctx, call, ONE_RANK, saved)


def _operator_backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
    dx, dweights, *expert_grads = _gradients(ctx, dy)
    grads = dx, None, dweights, expert_grads, [None] * len(ctx.main_grads)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


moe_forward.register_autograd(_operator_backward, setup_context=_set_up_operator)
