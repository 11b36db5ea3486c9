"""The boundary under autograd: a Function in eager mode, and custom ops for tracers.

Both run the same two passes. An op can return neither None nor one of its inputs, so an empty
tensor stands in for those. The Function returns an opening's `residual` itself, which brings that
gradient into the fused backward, and it costs less host time.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.first_order import first_order
from tileweave.mhc.run import Settings, run_backward, run_forward
from tileweave_kernels.mhc_interface import MhcInputs, MhcOptions, MhcOutputs, allocate_outputs

_INPUTS = ", ".join(
    f"Tensor{'' if name == 'residual' else '?'} {name}" for name in MhcInputs._fields
)
_GRADS = ", ".join(f"Tensor? grad_{name}" for name in MhcOutputs._fields)
_SETTINGS = (
    "float hc_eps, float norm_eps, int num_iters, float projection_eps, bool eps_inside_sqrt, "
    "bool round_mixes, int? token_tile, str backend"
)
_NUM_INPUTS, _NUM_OUTPUTS = len(MhcInputs._fields), len(MhcOutputs._fields)


def boundary(inputs: MhcInputs, settings: Settings) -> tuple[MhcOutputs, Tensor | None]:
    """The differentiable results, and the statistics."""
    if torch.compiler.is_compiling() or type(inputs.residual) not in (Tensor, torch.nn.Parameter):
        results = forward_op(*inputs, *settings.options, settings.token_tile, settings.backend)
        streams, *others, statistics = _computed(inputs, results)
    else:
        streams, *others, statistics = _Boundary.apply(settings, *inputs)
    return MhcOutputs(inputs.residual if streams is None else streams, *others), statistics


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Any) -> tuple[Tensor | None, ...]:
        inputs = MhcInputs(*tensors)
        outputs, statistics = run_forward(inputs, settings)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, outputs.new_residual, outputs.pre_mix, statistics)
        if statistics is not None:
            ctx.mark_non_differentiable(statistics)
        streams = inputs.residual if outputs.new_residual is None else outputs.new_residual
        return streams, *outputs[1:], statistics

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        *inputs, new_residual, pre_mix, statistics = ctx.saved_tensors
        grad_outputs = MhcOutputs(*grads[:_NUM_OUTPUTS])
        saved = (MhcInputs(*inputs), new_residual, pre_mix, statistics)
        with torch.no_grad():
            results = run_backward(grad_outputs, *saved, ctx.settings)
        return None, *first_order("mega_mhc", results, (*grads, *inputs))


def _settings(arguments: Sequence[Any]) -> Settings:
    *options, token_tile, backend = arguments[-len(MhcOptions._fields) - 2 :]
    return Settings(MhcOptions(*options), token_tile, backend)


def _filled(tensors: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in tensors)


def _computed(inputs: MhcInputs, results: Sequence[Any]) -> list[Any]:
    """The forward op's six results, or their gradients, with None for the stand-ins."""
    prepares = inputs.phi is not None
    sums = prepares or inputs.previous_pre_mix is not None
    computed = (inputs.previous_output is not None, prepares, prepares, prepares, sums, prepares)
    return [x if real else None for x, real in zip(results, computed, strict=True)]


@torch.library.custom_op(
    "tileweave::mhc_forward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_SETTINGS}) -> ({', '.join(['Tensor'] * (_NUM_OUTPUTS + 1))})",
)
def forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:_NUM_INPUTS])
    outputs, statistics = run_forward(inputs, _settings(arguments))
    return _filled((*outputs, statistics), inputs.residual)


@forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:_NUM_INPUTS])
    outputs, statistics = allocate_outputs(inputs, _settings(arguments).options)
    return _filled((*outputs, statistics), inputs.residual)


@torch.library.custom_op(
    "tileweave::mhc_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_GRADS}, Tensor? new_residual, Tensor? pre_mix, Tensor? statistics, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * _NUM_INPUTS)})",
)
def backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, rest = MhcInputs(*arguments[:_NUM_INPUTS]), arguments[_NUM_INPUTS:]
    new_residual, pre_mix, statistics = rest[_NUM_OUTPUTS : _NUM_OUTPUTS + 3]
    grads = run_backward(
        MhcOutputs(*rest[:_NUM_OUTPUTS]), inputs, new_residual, pre_mix, statistics, _settings(rest)
    )
    return _filled(grads, inputs.residual)


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:_NUM_INPUTS])
    return _filled((None if x is None else x.new_empty(x.shape) for x in inputs), inputs.residual)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors = MhcInputs(*inputs[:_NUM_INPUTS])
    new_residual, pre_mix, *_, statistics = _computed(tensors, output)
    ctx.settings = inputs[_NUM_INPUTS:]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[-1])
    ctx.save_for_backward(*tensors, new_residual, pre_mix, statistics)


def _differentiate(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    inputs = MhcInputs(*tensors[:_NUM_INPUTS])
    grad_outputs = _computed(inputs, grads)[:_NUM_OUTPUTS]
    results = backward_op(*inputs, *grad_outputs, *tensors[_NUM_INPUTS:], *ctx.settings)
    grad_inputs = [None if x is None else grad for x, grad in zip(inputs, results, strict=True)]
    return *grad_inputs, *[None] * len(ctx.settings)


forward_op.register_autograd(_differentiate, setup_context=_setup_context)
