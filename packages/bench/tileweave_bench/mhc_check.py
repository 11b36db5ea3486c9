"""One step of a boundary, and how far its results and gradients are from the FP64 reference."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tileweave_bench.mhc_peers import Boundary
from tileweave_bench.moe_problems import seeded
from tileweave_bench.timing import Work
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference


class MhcCheck:
    """Every contender's backward gets the same random gradients."""

    def __init__(self, inputs: Any) -> None:
        self._inputs, self._shifted = inputs, inputs.previous_pre_mix is not None
        dtype, device = inputs.residual.dtype, inputs.residual.device
        normal = partial(torch.randn, generator=seeded(device, 1), device=device)
        # As in a model, a mix's gradient is a sum over H values. At unit size it would be too
        # small a part of any other gradient for a mistake in it to show.
        mixes = (inputs.previous_post_mix, inputs.previous_post_mix, inputs.previous_residual_mix)
        grads = [normal(x.shape) for x in (inputs.residual, *mixes, inputs.previous_output)]
        grads[1:4] = [grad * inputs.residual.shape[-1] ** 0.5 for grad in grads[1:4]]
        self._upstream = self._used([grad.to(dtype) for grad in grads])

    @cached_property
    def _expected(self) -> tuple[list[Tensor], list[Tensor]]:
        """The reference's results and gradients."""
        wide: list[Any] = [
            x if x is None else x.detach().double().requires_grad_() for x in self._inputs
        ]
        outputs = mhc_reference(*wide)
        leaves = [x for x in wide if x is not None]
        upstream = [grad.double() for grad in self._upstream]
        grads = torch.autograd.grad(self._used(outputs), leaves, upstream)
        return [output.detach() for output in outputs], _join_scalars(grads)

    def step(self, boundary: Boundary) -> Work:
        """Forward and backward."""
        upstream = self._upstream_like(boundary.forward(), boundary)
        used, leaves = self._used, boundary.leaves
        return lambda: torch.autograd.grad(used(boundary.forward()), leaves, upstream)

    def errors(self, boundary: Boundary) -> dict[str, float]:
        """The largest relative error among the results, and among the gradients."""
        expected_outputs, expected_grads = self._expected
        outputs = boundary.forward()
        streams = outputs[0].mT if boundary.streams_last else outputs[0]
        error = _largest_error([streams, *outputs[1:]], expected_outputs)
        upstream = self._upstream_like(outputs, boundary)
        grads = torch.autograd.grad(self._used(outputs), boundary.leaves, upstream)
        ordered = _join_scalars(boundary.as_ours(grads))
        return {"error": error, "grad_error": _largest_error(ordered, expected_grads)}

    def _used(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """As in a model, only a shifted chain sends `pre_mix` a gradient."""
        return outputs if self._shifted else (outputs[0], *outputs[2:])

    def _upstream_like(self, outputs: Sequence[Tensor], boundary: Boundary) -> list[Tensor]:
        streams, *others = self._upstream
        streams = streams.mT.contiguous() if boundary.streams_last else streams
        pairs = zip([streams, *others], self._used(outputs), strict=True)
        return [grad.to(output.dtype).view(output.shape) for grad, output in pairs]


def _join_scalars(grads: Sequence[Tensor]) -> list[Tensor]:
    """`alpha`'s three sums can cancel to nearly zero, so they are judged along with `bias`'s."""
    *others, alpha, bias, norm_weight = grads
    return [*others, torch.cat([alpha, bias]), norm_weight]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(relative_error(tensor.reshape(wanted.shape), wanted) for tensor, wanted in pairs)
