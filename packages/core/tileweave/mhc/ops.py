"""The boundary's two passes as the `torch.library` operators that tracers see.

An operator can return neither None nor one of its inputs, so an empty tensor stands in for those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.mhc.run import Settings, run_backward, run_forward
from tileweave_kernels.common.mhc import MhcInputs, MhcOptions, MhcOutputs, allocate_outputs

_INPUTS = ", ".join(
    f"Tensor{'' if name == 'residual' else '?'} {name}" for name in MhcInputs._fields
)
_GRADS = ", ".join(f"Tensor? grad_{name}" for name in MhcOutputs._fields)
_SETTINGS = (
    "float hc_eps, float norm_eps, int num_iters, float projection_eps, bool eps_inside_sqrt, "
    "bool round_mixes, int? token_tile, str backend"
)
NUM_INPUTS, NUM_OUTPUTS = len(MhcInputs._fields), len(MhcOutputs._fields)


def settings_of(arguments: Sequence[Any]) -> Settings:
    *options, token_tile, backend = arguments[-len(MhcOptions._fields) - 2 :]
    return Settings(MhcOptions(*options), token_tile, backend)


def _filled(tensors: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in tensors)


def computed_results(inputs: MhcInputs, results: Sequence[Any]) -> list[Any]:
    """The forward op's six results, or their gradients, with None for the stand-ins."""
    prepares = inputs.phi is not None
    sums = prepares or inputs.previous_pre_mix is not None
    computed = (inputs.previous_output is not None, prepares, prepares, prepares, sums, prepares)
    return [x if real else None for x, real in zip(results, computed, strict=True)]


@torch.library.custom_op(
    "tileweave::mhc_forward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_SETTINGS}) -> ({', '.join(['Tensor'] * (NUM_OUTPUTS + 1))})",
)
def forward_op(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:NUM_INPUTS])
    outputs, statistics = run_forward(inputs, settings_of(arguments))
    return _filled((*outputs, statistics), inputs.residual)


@forward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:NUM_INPUTS])
    outputs, statistics = allocate_outputs(inputs, settings_of(arguments).options)
    return _filled((*outputs, statistics), inputs.residual)


@torch.library.custom_op(
    "tileweave::mhc_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_GRADS}, Tensor? new_residual, Tensor? pre_mix, Tensor? statistics, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * NUM_INPUTS)})",
)
def backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, rest = MhcInputs(*arguments[:NUM_INPUTS]), arguments[NUM_INPUTS:]
    new_residual, pre_mix, statistics = rest[NUM_OUTPUTS : NUM_OUTPUTS + 3]
    grads = run_backward(
        MhcOutputs(*rest[:NUM_OUTPUTS]),
        inputs,
        new_residual,
        pre_mix,
        statistics,
        settings_of(rest),
    )
    return _filled(grads, inputs.residual)


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = MhcInputs(*arguments[:NUM_INPUTS])
    return _filled((None if x is None else x.new_empty(x.shape) for x in inputs), inputs.residual)
