"""From a token's projection to its mixes, and back. Tokens are the last axis, which vectorises."""

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcOptions
from tileweave_kernels.torch.mhc.buffers import MhcBuffers


def projection_scale(state: MhcBuffers, rows: slice) -> tuple[Tensor, Tensor]:
    """The factor that normalises the projection, and its gradient to a stream value x, over x."""
    width = state.spec.num_streams * state.spec.hidden_size
    mean_square, eps = state.square_sum[rows] / width, state.options.projection_eps
    if state.options.eps_inside_sqrt:
        scale = torch.rsqrt(mean_square + eps)
        return scale, scale**3 / -width
    rms = mean_square.sqrt()
    scale = 1 / (rms + eps)
    return scale, torch.where(rms > 0, scale**2 / (rms * -width), 0)


def logits_of(state: MhcBuffers, normalised: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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


def mapping(state: MhcBuffers, rows: slice, columns: slice) -> None:
    scale, _ = projection_scale(state, rows)
    pre, post, mix = logits_of(state, state.projected[rows] * scale[:, None])
    state.pre_mix[rows] = pre.sigmoid().T + state.options.hc_eps
    state.post_mix[rows] = 2 * post.sigmoid().T
    state.residual_mix[rows] = sinkhorn(mix.softmax(1), state.options).permute(2, 0, 1)


def mapping_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    projected = state.projected[rows]
    scale, slope = projection_scale(state, rows)
    normalised = projected * scale[:, None]
    pre, post, mix = logits_of(state, normalised)
    grad_pre, grad_post, grad_mix = (
        torch.zeros_like(like) if grad is None else grad[rows].movedim(0, -1).float().contiguous()
        for grad, like in (
            (state.grad_pre_mix, pre),
            (state.grad_post_mix, post),
            (state.grad_residual_mix, mix),
        )
    )
    if not state.spec.shifted:
        grad_pre = grad_pre + state.pre_sums[rows].T
    parts = [
        grad_pre * pre.sigmoid() * (-pre).sigmoid(),
        2 * grad_post * post.sigmoid() * (-post).sigmoid(),
        sinkhorn_grad(grad_mix, mix, state.options).flatten(0, 1),
    ]
    grad_logits = torch.cat(parts).T
    state.bias_sums.add_(grad_logits.sum(0))
    products = (grad_logits * normalised).sum(0).split(state.logit_counts)
    state.alpha_sums.add_(torch.stack([part.sum() for part in products]))
    grad_normalised = grad_logits * state.logit_alpha
    state.grad_projected[rows] = grad_normalised * scale[:, None]
    state.stream_gain[rows] = (grad_normalised * projected).sum(1) * slope


STEPS = {step.__name__: step for step in (mapping, mapping_grad)}
