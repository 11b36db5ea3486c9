"""The boundaries that `tileweave bench mhc` times, and how far one is from the reference."""

import argparse
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_bench.harness.timing import Work
from tileweave_bench.moe.problems import seeded
from tileweave_kernels.reference.accuracy import relative_error
from tileweave_kernels.reference.mhc import mhc_reference
from tileweave_recipes.commands.arguments import count

SHAPES = {"cuda": [(8192, 4096), (4096, 7168)], "cpu": [(1024, 512), (512, 4096)]}
FORMS = ("classic", "shifted")


class MhcProblem(NamedTuple):
    """The arguments of `mega_mhc`."""

    previous_output: Tensor
    residual: Tensor
    previous_pre_mix: Tensor | None
    previous_post_mix: Tensor
    previous_residual_mix: Tensor
    phi: Tensor
    alpha: Tensor
    bias: Tensor
    norm_weight: Tensor

    def to(self, dtype: torch.dtype) -> "MhcProblem":
        """The mixes and their parameters stay in FP32."""
        output, residual, weight = (x.to(dtype) for x in (*self[:2], self.norm_weight))
        return self._replace(previous_output=output, residual=residual, norm_weight=weight)


class Boundary(NamedTuple):
    forward: Callable[[], tuple[Tensor, ...]]
    """Returns what `mega_mhc` does, in any shapes of the same sizes."""
    leaves: list[Tensor]
    as_ours: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple
    """From the gradients of `leaves` to those of `mega_mhc`'s arguments."""
    note: str = ""
    streams_last: bool = False
    """Whether its new residual is [T, H, n]."""


def parse_shape(text: str) -> tuple[int, int]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 8192x4096")
    num_tokens, hidden_size = map(count, text.split("x"))
    return num_tokens, hidden_size


def make_problem(
    shape: tuple[int, int, int], shifted: bool, dtype: torch.dtype, device: torch.device
) -> MhcProblem:
    num_tokens, n, hidden_size = shape
    normal = partial(torch.randn, generator=seeded(device, 0), device=device)
    return MhcProblem(
        normal(num_tokens, hidden_size, dtype=dtype),
        normal(shape, dtype=dtype),
        normal(num_tokens, n).sigmoid() if shifted else None,
        2 * normal(num_tokens, n).sigmoid(),
        normal(num_tokens, n, n).softmax(-1),
        normal(n * (n + 2), n * hidden_size) / (n * hidden_size) ** 0.5,
        torch.ones(3, device=device),
        normal(n * (n + 2)) / 2,
        1 + normal(hidden_size, dtype=dtype) / 4,
    )


class MhcCheck:
    """Every contender's backward gets the same random gradients."""

    def __init__(self, inputs: MhcProblem) -> None:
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
        return [output.detach() for output in outputs], join_scalars(grads)

    def step(self, boundary: Boundary) -> Work:
        """Forward and backward."""
        upstream = self._upstream_like(boundary.forward(), boundary)
        used, leaves = self._used, boundary.leaves
        return lambda: torch.autograd.grad(used(boundary.forward()), leaves, upstream)

    def error(self, boundary: Boundary) -> float:
        """The largest relative error among the results and the gradients."""
        expected_outputs, expected_grads = self._expected
        outputs = boundary.forward()
        streams = outputs[0].mT if boundary.streams_last else outputs[0]
        error = _largest_error([streams, *outputs[1:]], expected_outputs)
        upstream = self._upstream_like(outputs, boundary)
        grads = torch.autograd.grad(self._used(outputs), boundary.leaves, upstream)
        ordered = join_scalars(boundary.as_ours(grads))
        return max(error, _largest_error(ordered, expected_grads))

    def _used(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """As in a model, only a shifted chain sends `pre_mix` a gradient."""
        return outputs if self._shifted else (outputs[0], *outputs[2:])

    def _upstream_like(self, outputs: Sequence[Tensor], boundary: Boundary) -> list[Tensor]:
        streams, *others = self._upstream
        streams = streams.mT.contiguous() if boundary.streams_last else streams
        pairs = zip([streams, *others], self._used(outputs), strict=True)
        return [grad.to(output.dtype).view(output.shape) for grad, output in pairs]


def join_scalars(grads: Sequence[Tensor]) -> list[Tensor]:
    """`alpha`'s three sums can cancel to nearly zero, so they are judged along with `bias`'s."""
    *others, alpha, bias, norm_weight = grads
    return [*others, torch.cat([alpha, bias]), norm_weight]


def _largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return max(relative_error(tensor.reshape(wanted.shape), wanted) for tensor, wanted in pairs)
