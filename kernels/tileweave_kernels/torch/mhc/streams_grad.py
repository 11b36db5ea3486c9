"""The backward's steps toward the streams. Each takes a tile's tokens and its columns.

v is the weighted sum of the streams, which the RMSNorm turns into the block's input.
"""

from torch import Tensor

from tileweave_kernels.torch.mhc.buffers import MhcBuffers


def normalised_v(state: MhcBuffers, rows: slice, columns: slice) -> Tensor:
    """v over its RMS."""
    weights = state.pre[rows] * state.norm_scale[rows, None]
    return (weights[:, None] @ state.stream_tile(rows, columns))[:, 0]


def _grad_v(state: MhcBuffers, rows: slice, columns: slice, overlap: Tensor | None) -> Tensor:
    """`overlap` is the normalised v dotted with its gradient; None where the tile is whole rows."""
    grad = state.grad_block_input[rows, columns].float()
    if not state.spec.norm:
        return grad
    grad = grad * state.norm_weight[columns].float()
    normalised = state.shared(normalised_v, rows, columns)
    along = (grad * normalised).sum(1) if overlap is None else overlap[rows]
    grad.addcmul_(normalised, along[:, None], value=-1 / state.spec.hidden_size)
    return grad.mul_(state.norm_scale[rows, None])


def pre_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    grad_v = _grad_v(state, rows, columns, None)
    state.pre_sums[rows] = (grad_v[:, None] @ state.stream_tile(rows, columns).mT)[:, 0]


def projection_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    grad = state.grad_streams(rows, columns)
    phi = state.phi[:, :, columns].flatten(1)
    grad.view(len(grad), -1).addmm_(state.grad_projected[rows], phi)
    grad.addcmul_(state.stream_tile(rows, columns), state.stream_gain[rows, None, None])


def input_mix_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    streams = state.stream_tile(rows, columns)
    grad_v = _grad_v(state, rows, columns, state.overlap if state.spec.norm else None)
    state.grad_streams(rows, columns).addcmul_(state.pre[rows, :, None].float(), grad_v[:, None])
    if state.spec.shifted:
        state.pre_sums[rows] += (grad_v[:, None] @ streams.mT)[:, 0]


def post_mix_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    grad = state.grad_streams(rows, columns, last=True)
    if state.spec.opens:
        state.grad_residual[rows, :, columns] = grad
        return
    post, mix = state.previous_post_mix[rows].float(), state.previous_residual_mix[rows].float()
    state.grad_residual[rows, :, columns] = mix @ grad
    state.grad_previous_output[rows, columns] = (post[:, None] @ grad)[:, 0]
    state.residual_mix_sums[rows] += state.residual[rows, :, columns].float() @ grad.mT
    state.post_sums[rows] += (state.previous_output[rows, None, columns].float() @ grad.mT)[:, 0]


def mix_sum(state: MhcBuffers, rows: slice, columns: slice) -> None:
    if state.spec.shifted:
        state.grad_previous_pre_mix[rows] = state.pre_sums[rows]
    if not state.spec.opens:
        state.grad_previous_post_mix[rows] = state.post_sums[rows]
        state.grad_previous_residual_mix[rows] = state.residual_mix_sums[rows]


STEPS = {
    step.__name__: step
    for step in (pre_grad, projection_grad, input_mix_grad, post_mix_grad, mix_sum)
}
