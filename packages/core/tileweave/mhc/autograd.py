"""The boundary as one autograd node: a Function in eager mode, and an operator for tracers.

The Function returns an opening's `residual` itself, which brings that gradient into the fused
backward, and it costs less host time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweave.mhc import signature
from tileweave.mhc.checks import Settings, check_inputs
from tileweave.mhc.ops import NUM_INPUTS, computed_results, mhc_backward, mhc_forward, unflatten
from tileweave.tensors import ACTIVATION_DTYPES, check_storage
from tileweave.tracing import direct_apply, first_order, is_traced, refuse_transforms
from tileweave_kernels.common.mhc import MhcInputs


def boundary(inputs: Sequence[Any], settings: Settings) -> Sequence[Any]:
    """The five differentiable results, and the statistics."""
    refuse_transforms("mega_mhc")
    inputs = autocast(inputs)
    if not is_traced(*inputs):
        return _apply(settings, *inputs)
    check_inputs(MhcInputs(*inputs), closes=inputs[5] is None)
    streams, *others = computed_results(inputs, mhc_forward(*inputs, *settings.flat()))
    return inputs[1] if streams is None else streams, *others


def autocast(inputs: Sequence[Any]) -> Sequence[Any]:
    """Under autocast, `previous_output` takes the streams' dtype."""
    output, residual, *others = inputs
    if (
        not (isinstance(output, Tensor) and isinstance(residual, Tensor))
        or output.dtype == residual.dtype
    ):
        return inputs
    if output.dtype not in ACTIVATION_DTYPES or not torch.is_autocast_enabled(output.device.type):
        return inputs
    if not is_traced(output):
        check_storage(output, "previous_output")
    return output.to(residual.dtype), residual, *others


def gradients(given: Sequence[Any], settings: Settings) -> Sequence[Any]:
    """As `signature.run`."""
    if not is_traced(*given):
        return signature.run(given, settings)
    results = mhc_backward(*given, *settings.flat())
    return [None if x is None else grad for x, grad in zip(given, results, strict=False)]


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *inputs: Any) -> tuple[Tensor | None, ...]:
        streams, *others = results = signature.run(inputs, settings)
        _save(ctx, settings, inputs, results)
        return inputs[1] if streams is None else streams, *others

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, grads[:-1])


_apply = direct_apply(_Boundary)


def _save(ctx: Any, settings: Settings, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    new_residual, pre_mix, *_, statistics = results
    ctx.settings = settings
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, new_residual, pre_mix, statistics)
    if statistics is not None:
        ctx.mark_non_differentiable(statistics)


def _differentiate(ctx: Any, grads: Sequence[Any]) -> Sequence[Tensor | None]:
    saved = ctx.saved_tensors
    given = (*saved[:NUM_INPUTS], *grads, *saved[NUM_INPUTS:])
    if not torch.is_grad_enabled():
        return gradients(given, ctx.settings)
    sources = (*grads, *saved[:NUM_INPUTS])
    return first_order("mega_mhc", partial(gradients, given, ctx.settings), sources)


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    results = computed_results(inputs, output)
    ctx.computed = [result is not None for result in results]
    _save(ctx, unflatten(inputs), inputs[:NUM_INPUTS], results)


def _operator_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    real = [grad if computed else None for grad, computed in zip(grads, ctx.computed, strict=True)]
    return *_differentiate(ctx, real[:-1]), *[None] * len(ctx.settings.flat())


mhc_forward.register_autograd(_operator_backward, setup_context=_set_up_operator)
