"""One pass over checked tensors with one token axis: allocate, plan, and hand to a backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from tileweave.backends import select_backend
from tileweave.machinery import dense
from tileweave_kernels.common.mhc import (
    MhcInputs,
    MhcKernels,
    MhcOptions,
    MhcOutputs,
    allocate_outputs,
    saved_of,
    spec_of,
)
from tileweave_plan import Direction, Plan, token_bucket
from tileweave_plan.mhc.graph import MhcSpec


class Settings(NamedTuple):
    options: MhcOptions
    token_tile: int | None
    backend: str
    kernels: MhcKernels | None = None
    """Runs the passes in place of `backend`, on whatever device."""

    def flat(self) -> tuple[object, ...]:
        """As the operators take them."""
        return *self.options, self.token_tile, self.backend


def run_forward(inputs: MhcInputs, settings: Settings) -> tuple[MhcOutputs, Tensor | None]:
    """The results that this form computes, and the statistics that its backward needs."""
    inputs = _contiguous(inputs)
    kernels, plan = _planned(inputs, settings, "forward")
    outputs, statistics = allocate_outputs(inputs, settings.options)
    if inputs.residual.shape[0]:
        saved = saved_of(inputs, outputs, statistics)
        kernels.forward(plan, settings.options, inputs, outputs, saved)
    return outputs, statistics


def run_backward(
    grads: MhcOutputs,
    inputs: MhcInputs,
    new_residual: Tensor | None,
    pre_mix: Tensor | None,
    statistics: Tensor | None,
    settings: Settings,
) -> MhcInputs:
    """A gradient for every input that is not None. A missing output gradient counts as zero."""
    if not inputs.residual.shape[0]:
        return MhcInputs._make(None if x is None else x.new_zeros(x.shape) for x in inputs)
    inputs = _contiguous(inputs)
    kernels, plan = _planned(inputs, settings, "backward")
    if plan.spec.has_block_input and grads.block_input is None:
        grads = grads._replace(block_input=torch.zeros_like(inputs.residual[:, 0]))
    kept = _contiguous(MhcOutputs(new_residual, pre_mix, None, None, None))
    grad_inputs = MhcInputs._make([None if x is None else torch.empty_like(x) for x in inputs])
    saved = saved_of(inputs, kept, dense(statistics, "the statistics"))
    kernels.backward(plan, settings.options, inputs, saved, _contiguous(grads), grad_inputs)
    return grad_inputs


def _planned(
    inputs: MhcInputs, settings: Settings, direction: Direction
) -> tuple[MhcKernels, Plan[MhcSpec]]:
    device = inputs.residual.device
    kernels = settings.kernels or select_backend(settings.backend, device).mhc
    spec = spec_of(inputs, token_bucket(inputs.residual.shape[0]), settings.token_tile)
    return kernels, kernels.plan(spec, direction, device)


def _contiguous[Tensors: (MhcInputs, MhcOutputs)](tensors: Tensors) -> Tensors:
    return type(tensors)._make(map(dense, tensors, tensors._fields))
