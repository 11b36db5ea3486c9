"""The boundary as one autograd node: a Function in eager mode, and an operator for tracers.

The Function returns an opening's `residual` itself, which brings that gradient into the fused
backward, and it costs less host time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.machinery import first_order, is_traced, no_grad, refuse_transforms
from tileweave.mhc.ops import NUM_INPUTS, backward_op, computed_results, forward_op, settings_of
from tileweave.mhc.run import Settings, run_backward, run_forward
from tileweave_kernels.common.mhc import MhcInputs, MhcOutputs


def boundary(inputs: MhcInputs, settings: Settings) -> tuple[MhcOutputs, Tensor | None]:
    """The differentiable results, and the statistics."""
    refuse_transforms("mega_mhc")
    if is_traced(*inputs):
        results = computed_results(inputs, forward_op(*inputs, *settings.flat()))
    else:
        results = _Boundary.apply(settings, *inputs)
    streams, *others, statistics = results
    return MhcOutputs(inputs.residual if streams is None else streams, *others), statistics


def gradients(
    grads: MhcOutputs, inputs: MhcInputs, kept: Sequence[Any], settings: Settings
) -> Sequence[Tensor | None]:
    """Of the inputs. `kept` is new_residual, pre_mix and the statistics."""
    new_residual, pre_mix, statistics = kept
    with no_grad():
        if not is_traced(inputs.residual, *grads):
            return run_backward(grads, inputs, new_residual, pre_mix, statistics, settings)
        results = backward_op(*inputs, *grads, *kept, *settings.flat())
    return [None if x is None else grad for x, grad in zip(inputs, results, strict=True)]


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Any) -> tuple[Tensor | None, ...]:
        inputs = MhcInputs(*tensors)
        outputs, statistics = run_forward(inputs, settings)
        _save(ctx, settings, inputs, outputs, statistics)
        streams, *others = outputs
        return inputs.residual if streams is None else streams, *others, statistics

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, grads)


def _save(
    ctx: Any, settings: Settings, inputs: MhcInputs, outputs: MhcOutputs, statistics: Tensor | None
) -> None:
    ctx.settings = settings
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, outputs.new_residual, outputs.pre_mix, statistics)
    if statistics is not None:
        ctx.mark_non_differentiable(statistics)


def _differentiate(ctx: Any, grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
    (*inputs, new_residual, pre_mix, statistics), (*grad_outputs, _) = ctx.saved_tensors, grads
    kept = (new_residual, pre_mix, statistics)
    results = gradients(MhcOutputs(*grad_outputs), MhcInputs(*inputs), kept, ctx.settings)
    return first_order("mega_mhc", results, (*grad_outputs, *inputs))


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors = MhcInputs(*inputs[:NUM_INPUTS])
    *outputs, statistics = computed_results(tensors, output)
    ctx.computed = [result is not None for result in (*outputs, statistics)]
    _save(ctx, settings_of(inputs), tensors, MhcOutputs(*outputs), statistics)


def _operator_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    real = [grad if computed else None for grad, computed in zip(grads, ctx.computed, strict=True)]
    return *_differentiate(ctx, real), *[None] * len(ctx.settings.flat())


forward_op.register_autograd(_operator_backward, setup_context=_set_up_operator)
