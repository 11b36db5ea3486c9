"""From a token's projection to its mixes, and back. Tokens are the last axis, which vectorises."""

import torch
from torch import Tensor

from tileweave_kernels.mhc_interface import MhcOptions
from tileweave_kernels.torch.mhc.state import State


def projection_scale(state: State, rows: slice) -> tuple[Tensor, Tensor]:
    """The factor that normalises the projection, and its gradient to a stream value x, over x."""
    width = state.spec.num_streams * state.spec.hidden_size
    mean_square, eps = state.square_sum[rows] / width, state.options.projection_eps
    if state.options.eps_inside_sqrt:
        scale = torch.rsqrt(mean_square + eps)
        return scale, scale**3 / -width
    rms = mean_square.sqrt()
    scale = 1 / (rms + eps)
    return scale, torch.where(rms > 0, scale**2 / (rms * -width), 0)


def logits_of(state: State, normalised: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[T, K] in; [n, T], [n, T] and [n, n, T] out."""
    logits = torch.addcmul(state.bias, normalised, state.logit_alpha).T.contiguous()
    pre, post, mix = logits.split(state.logit_counts)
    return pre, post, mix.unflatten(0, (len(pre), -1))


def sinkhorn(
    probabilities: Tensor, options: MhcOptions, history: list[tuple[Tensor, Tensor]] | None = None
) -> Tensor:
    """Divides by column and row sums in turn. `history` gets each quotient and divisor."""
    matrix = probabilities + options.hc_eps
    for step in range(2 * options.num_iters - 1):
        divisor = matrix.sum(step % 2, keepdim=True).add_(options.hc_eps)
        matrix = matrix / divisor
        if history is not None:
            history.append((matrix, divisor))
    return matrix


def sinkhorn_grad(grad: Tensor, logits: Tensor, options: MhcOptions) -> Tensor:
    """The gradient to the logits, through the iterations that ran."""
    probabilities = logits.softmax(1)
    history: list[tuple[Tensor, Tensor]] = []
    sinkhorn(probabilities, options, history)
    for step, (matrix, divisor) in reversed(list(enumerate(history))):
        grad = (grad - (grad * matrix).sum(step % 2, keepdim=True)).div_(divisor)
    return probabilities * (grad - (grad * probabilities).sum(1, keepdim=True))
