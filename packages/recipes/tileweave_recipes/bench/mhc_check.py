"""One step of a boundary, and how far its results and gradients are from the FP64 reference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.mhc_interface import MhcInputs
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_recipes.bench.mhc_peers import Boundary
from tileweave_recipes.bench.timing import Work


class MhcCheck:
    """Every contender's backward gets the same random gradients."""

    def __init__(self, inputs: MhcInputs) -> None:
        self._shifted = inputs.previous_pre_mix is not None
        dtype, device = inputs.residual.dtype, inputs.residual.device
        wide: list[Any] = [x if x is None else x.detach().double().requires_grad_() for x in inputs]
        outputs = mhc_reference(*wide)
        normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(1))
        # As in a model, a mix's gradient is a sum over H values. At unit size it would be too
        # small a part of any other gradient for a mistake in it to show.
        mix_scale = inputs.residual.shape[-1] ** 0.5
        scales = (1, mix_scale, mix_scale, mix_scale, 1)
        self._upstream = self._used(
            [
                (scale * normal(output.shape, device=device)).to(dtype)
                for output, scale in zip(outputs, scales, strict=True)
            ]
        )
        leaves = [x for x in wide if x is not None]
        upstream = [grad.double() for grad in self._upstream]
        self._grads = _join_scalars(torch.autograd.grad(self._used(outputs), leaves, upstream))
        self._outputs = [output.detach() for output in outputs]

    def step(self, boundary: Boundary) -> Work:
        """Forward and backward."""
        upstream = self._upstream_like(boundary.forward())
        used, leaves = self._used, boundary.leaves
        return lambda: torch.autograd.grad(used(boundary.forward()), leaves, upstream)

    def errors(self, boundary: Boundary) -> dict[str, float]:
        """The largest relative error among the results, and among the gradients."""
        outputs = boundary.forward()
        error = _largest_error(outputs, self._outputs)
        upstream = self._upstream_like(outputs)
        grads = torch.autograd.grad(self._used(outputs), boundary.leaves, upstream)
        ordered = _join_scalars(boundary.as_ours(grads))
        return {"error": error, "grad_error": _largest_error(ordered, self._grads)}

    def _used(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """As in a model, only a shifted chain sends `pre_mix` a gradient."""
        return outputs if self._shifted else (outputs[0], *outputs[2:])

    def _upstream_like(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self._upstream, self._used(outputs), strict=True)
        return [grad.to(output.dtype).view(output.shape) for grad, output in pairs]


def _join_scalars(grads: Sequence[Tensor]) -> list[Tensor]:
    """`alpha`'s three sums can cancel to nearly zero, so they are judged along with `bias`'s."""
    *others, alpha, bias, norm_weight = grads
    return [*others, torch.cat([alpha, bias]), norm_weight]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(relative_error(tensor.reshape(wanted.shape), wanted) for tensor, wanted in pairs)
