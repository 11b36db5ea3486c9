"""One rank's MoE as an autograd node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tileweave.first_order import first_order
from tileweave.moe.call import MoeCall
from tileweave.moe.ops import moe_backward, moe_forward, run_backward, run_forward


def local_moe(call: MoeCall) -> Tensor:
    """y for a call whose ids all name this rank's experts. Differentiable."""
    leaves = (call.x, call.topk_weights, *call.experts)
    keep_z = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in leaves)
    if _is_traced(*leaves):
        return moe_forward(*call[:-1], keep_z, *call.options)[0]
    return _LocalMoe.apply(call, keep_z, *leaves)


def _is_traced(*tensors: Tensor) -> bool:
    """Only a tracer needs the operators. They cost host time, and their first call imports
    torch's compiler, and Triton with it."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
        return True
    return any(type(tensor) not in (Tensor, Parameter) for tensor in tensors)


class _LocalMoe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: MoeCall, keep_z: bool, *_: Tensor) -> Tensor:
        inputs = (*call[:-1], keep_z, *call.options)
        y, z, routing = run_forward(*inputs)
        _save(ctx, inputs, z, routing)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, dy, moe_backward if _is_traced(dy) else run_backward)


def _save(ctx: Any, inputs: tuple[Any, ...], z: Tensor, routing: Tensor) -> None:
    x, _, topk_weights, experts, main_grads, _, *options = inputs
    ctx.save_for_backward(x, topk_weights, z, routing, *experts)
    # Other microbatches add to these between our two passes, which a saved tensor would forbid.
    ctx.main_grads = main_grads
    ctx.trains_experts = any(weight.requires_grad for weight in experts)
    ctx.options = options


def _gradients(
    ctx: Any, dy: Tensor | None, run: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor | None, ...]:
    """Of x, `topk_weights` and each weight tensor."""
    x, topk_weights, z, routing, *experts = ctx.saved_tensors
    fresh = []
    if ctx.trains_experts and not ctx.main_grads:
        fresh = [torch.empty_like(weight) for weight in experts]
    dy = torch.zeros_like(x) if dy is None else dy
    saved = (x, topk_weights, z, routing, experts)
    with torch.no_grad():
        dx, dweights = run(dy, *saved, ctx.main_grads or fresh, bool(ctx.main_grads), *ctx.options)
    expert_grads: Sequence[Tensor | None] = fresh or [None] * len(experts)
    return first_order("mega_moe", (dx, dweights, *expert_grads), (dy, x, topk_weights, *experts))


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, z, routing = output
    ctx.mark_non_differentiable(z, routing)
    ctx.set_materialize_grads(False)
    _save(ctx, inputs, z, routing)


def _operator_backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Any, ...]:
    dx, dweights, *expert_grads = _gradients(ctx, dy, moe_backward)
    unused = [None] * (1 + len(ctx.options))
    return dx, None, dweights, expert_grads, [None] * len(ctx.main_grads), *unused


moe_forward.register_autograd(_operator_backward, setup_context=_set_up_operator)
