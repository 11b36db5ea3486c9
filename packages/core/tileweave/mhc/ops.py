"""The boundary's two passes as the `torch.library` operators that tracers see.

An operator can return neither None nor one of its inputs, so an empty tensor stands in for those.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.mhc import signature
from tileweave.mhc.checks import Settings
from tileweave_kernels.common.mhc import MhcInputs, MhcOptions, MhcOutputs

_INPUTS = ", ".join(
    f"Tensor{'' if name == 'residual' else '?'} {name}" for name in MhcInputs._fields
)
_GRADS = ", ".join(f"Tensor? grad_{name}" for name in MhcOutputs._fields)
_SETTINGS = (
    "float hc_eps, float norm_eps, int num_iters, float projection_eps, bool eps_inside_sqrt, "
    "bool round_mixes, int? token_tile, str backend, str launch"
)
NUM_INPUTS, NUM_OUTPUTS = len(MhcInputs._fields), len(MhcOutputs._fields)


def unflatten(arguments: Sequence[Any]) -> Settings:
    *options, token_tile, backend, launch = arguments[-len(MhcOptions._fields) - 3 :]
    return Settings(MhcOptions(*options), token_tile, backend, launch)


def _filled(tensors: Iterable[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if x is None else x for x in tensors)


def computed_results(inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """The forward op's six results, or their gradients, with None for the stand-ins."""
    output, _, pre_mix, _, _, phi, *_ = inputs
    prepares = phi is not None
    sums = prepares or pre_mix is not None
    computed = (output is not None, prepares, prepares, prepares, sums, prepares)
    return [x if real else None for x, real in zip(results, computed, strict=True)]


@torch.library.custom_op(
    "tileweave::mhc_forward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_SETTINGS}) -> ({', '.join(['Tensor'] * (NUM_OUTPUTS + 1))})",
)
def mhc_forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _filled(signature.run(arguments[:NUM_INPUTS], unflatten(arguments)), arguments[1])


@mhc_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    residual = arguments[1]
    layouts = signature.forward_layouts(arguments, unflatten(arguments).options.round_mixes)
    results = {
        n: residual.new_empty(*residual.shape[:-2], *s, dtype=d) for n, (s, d) in layouts.items()
    }
    return _filled(map(results.get, (*MhcOutputs._fields, "statistics")), residual)


@torch.library.custom_op(
    "tileweave::mhc_backward",
    mutates_args=(),
    schema=f"({_INPUTS}, {_GRADS}, Tensor? new_residual, Tensor? pre_mix, Tensor? statistics, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * NUM_INPUTS)})",
)
def mhc_backward(*arguments: Any) -> tuple[Tensor, ...]:
    given = arguments[: NUM_INPUTS + NUM_OUTPUTS + 3]
    return _filled(signature.run(given, unflatten(arguments)), arguments[1])


@mhc_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    grads = (None if x is None else x.new_empty(x.shape) for x in arguments[:NUM_INPUTS])
    return _filled(grads, arguments[1])
