"""The backward's steps. Each takes a tile's tokens and its columns of the hidden size.

v is the weighted sum of the streams, which the RMSNorm turns into the block's input.
"""

import torch
from torch import Tensor

from tileweave_kernels.torch.mhc.mapping import logits_of, projection_scale, sinkhorn_grad
from tileweave_kernels.torch.mhc.state import State


def _normalised(state: State, rows: slice, columns: slice) -> Tensor:
    """v over its RMS."""
    weights = state.pre[rows] * state.norm_scale[rows, None]
    return (weights[:, None] @ state.stream_tile(rows, columns))[:, 0]


def _grad_v(state: State, rows: slice, columns: slice, overlap: Tensor | None) -> Tensor:
    """`overlap` is the normalised v dotted with its gradient; None where the tile is whole rows."""
    grad = state.grad_block_input[rows, columns].float()
    if not state.spec.norm:
        return grad
    grad = grad * state.norm_weight[columns].float()
    normalised = state.shared(_normalised, rows, columns)
    along = (grad * normalised).sum(1) if overlap is None else overlap[rows]
    grad.addcmul_(normalised, along[:, None], value=-1 / state.spec.hidden_size)
    return grad.mul_(state.norm_scale[rows, None])


def pre_grad(state: State, rows: slice, columns: slice) -> None:
    grad_v = _grad_v(state, rows, columns, None)
    state.pre_sums[rows] = (grad_v[:, None] @ state.stream_tile(rows, columns).mT)[:, 0]


def mapping_grad(state: State, rows: slice, columns: slice) -> None:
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


def norm_grad(state: State, rows: slice, columns: slice) -> None:
    grad = state.grad_block_input[rows, columns].float()
    products = state.shared(_normalised, rows, columns) * grad
    state.norm_weight_sums[columns] += products.sum(0)
    state.overlap[rows] += products @ state.norm_weight[columns].float()


def overlap_sum(state: State, rows: slice, columns: slice) -> None:
    """Nothing to do: tasks run one at a time here, and `norm_grad` adds into `overlap` itself."""


def phi_grad(state: State, rows: slice, columns: slice) -> None:
    streams = state.stream_tile(rows, columns)
    product = state.grad_projected[rows].T @ streams.flatten(1)
    state.phi_sums[:, :, columns] += product.unflatten(1, streams.shape[1:])


def projection_grad(state: State, rows: slice, columns: slice) -> None:
    grad = state.grad_streams(rows, columns)
    phi = state.phi[:, :, columns].flatten(1)
    grad.view(len(grad), -1).addmm_(state.grad_projected[rows], phi)
    grad.addcmul_(state.stream_tile(rows, columns), state.stream_gain[rows, None, None])


def input_mix_grad(state: State, rows: slice, columns: slice) -> None:
    streams = state.stream_tile(rows, columns)
    grad_v = _grad_v(state, rows, columns, state.overlap if state.spec.norm else None)
    state.grad_streams(rows, columns).addcmul_(state.pre[rows, :, None].float(), grad_v[:, None])
    if state.spec.shifted:
        state.pre_sums[rows] += (grad_v[:, None] @ streams.mT)[:, 0]


def post_mix_grad(state: State, rows: slice, columns: slice) -> None:
    grad = state.grad_streams(rows, columns, last=True)
    if state.spec.opens:
        state.grad_residual[rows, :, columns] = grad
        return
    post, mix = state.previous_post_mix[rows].float(), state.previous_residual_mix[rows].float()
    state.grad_residual[rows, :, columns] = mix @ grad
    state.grad_previous_output[rows, columns] = (post[:, None] @ grad)[:, 0]
    state.residual_mix_sums[rows] += state.residual[rows, :, columns].float() @ grad.mT
    state.post_sums[rows] += (state.previous_output[rows, None, columns].float() @ grad.mT)[:, 0]


def mix_sum(state: State, rows: slice, columns: slice) -> None:
    if state.spec.shifted:
        state.grad_previous_pre_mix[rows] = state.pre_sums[rows]
    if not state.spec.opens:
        state.grad_previous_post_mix[rows] = state.post_sums[rows]
        state.grad_previous_residual_mix[rows] = state.residual_mix_sums[rows]


def parameter_sum(state: State, rows: slice, columns: slice) -> None:
    state.grad_phi.view_as(state.phi_sums)[:, :, columns] = state.phi_sums[:, :, columns]
    if state.spec.norm:
        state.grad_norm_weight[columns] = state.norm_weight_sums[columns]
    if columns.start == 0:
        state.grad_alpha.copy_(state.alpha_sums)
        state.grad_bias.copy_(state.bias_sums)


STEPS = {
    step.__name__: step
    for step in (
        pre_grad,
        mapping_grad,
        norm_grad,
        overlap_sum,
        phi_grad,
        projection_grad,
        input_mix_grad,
        post_mix_grad,
        mix_sum,
        parameter_sum,
    )
}
