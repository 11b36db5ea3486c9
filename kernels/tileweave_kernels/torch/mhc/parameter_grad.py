"""The backward's steps toward the parameters. Each takes a tile's tokens and its columns."""

from torch import Tensor

from tileweave_kernels.torch.mhc.state import State
from tileweave_kernels.torch.mhc.streams_grad import normalised_v


def _products(state: State, rows: slice, columns: slice) -> Tensor:
    return state.shared(normalised_v, rows, columns) * state.grad_block_input[rows, columns].float()


def norm_weight_grad(state: State, rows: slice, columns: slice) -> None:
    state.norm_weight_sums[columns] += state.shared(_products, rows, columns).sum(0)


def overlap(state: State, rows: slice, columns: slice) -> None:
    products = state.shared(_products, rows, columns)
    state.overlap[rows] += products @ state.norm_weight[columns].float()


def norm_grad(state: State, rows: slice, columns: slice) -> None:
    norm_weight_grad(state, rows, columns)
    overlap(state, rows, columns)


def phi_grad(state: State, rows: slice, columns: slice) -> None:
    streams = state.stream_tile(rows, columns)
    product = state.grad_projected[rows].T @ streams.flatten(1)
    state.phi_sums[:, :, columns] += product.unflatten(1, streams.shape[1:])


def parameter_sum(state: State, rows: slice, columns: slice) -> None:
    state.grad_phi.view_as(state.phi_sums)[:, :, columns] = state.phi_sums[:, :, columns]
    if state.spec.norm:
        state.grad_norm_weight[columns] = state.norm_weight_sums[columns]
    if columns.start == 0:
        state.grad_alpha.copy_(state.alpha_sums)
        state.grad_bias.copy_(state.bias_sums)


STEPS = {
    step.__name__: step for step in (norm_weight_grad, overlap, norm_grad, phi_grad, parameter_sum)
}
