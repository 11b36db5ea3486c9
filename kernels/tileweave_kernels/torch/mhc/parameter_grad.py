"""The backward's steps toward the parameters. Each takes a tile's tokens and its columns."""

from tileweave_kernels.torch.mhc.buffers import MhcBuffers
from tileweave_kernels.torch.mhc.streams_grad import normalised_v


def norm_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    grad = state.grad_block_input[rows, columns].float()
    products = state.shared(normalised_v, rows, columns) * grad
    state.norm_weight_sums[columns] += products.sum(0)
    state.overlap[rows] += products @ state.norm_weight[columns].float()


def phi_grad(state: MhcBuffers, rows: slice, columns: slice) -> None:
    streams = state.stream_tile(rows, columns)
    product = state.grad_projected[rows].T @ streams.flatten(1)
    state.phi_sums[:, :, columns] += product.unflatten(1, streams.shape[1:])


def parameter_sum(state: MhcBuffers, rows: slice, columns: slice) -> None:
    state.grad_phi.view_as(state.phi_sums)[:, :, columns] = state.phi_sums[:, :, columns]
    if state.spec.norm:
        state.grad_norm_weight[columns] = state.norm_weight_sums[columns]
    if columns.start == 0:
        state.grad_alpha.copy_(state.alpha_sums)
        state.grad_bias.copy_(state.bias_sums)


STEPS = {step.__name__: step for step in (norm_grad, phi_grad, parameter_sum)}
