"""The forward's steps. Each takes a tile's tokens and its columns of the hidden size."""

import torch

from tileweave_kernels.torch.mhc.buffers import MhcBuffers


def post_mix(state: MhcBuffers, rows: slice, columns: slice) -> None:
    streams = (
        state.previous_residual_mix[rows].float().mT @ state.residual[rows, :, columns].float()
    )
    post = state.previous_post_mix[rows, :, None].float()
    streams.addcmul_(post, state.previous_output[rows, None, columns].float())
    state.new_residual[rows, :, columns] = streams


def projection(state: MhcBuffers, rows: slice, columns: slice) -> None:
    flat = state.stream_tile(rows, columns).flatten(1)
    state.projected[rows] += flat @ state.phi[:, :, columns].flatten(1).T
    state.square_sum[rows] += torch.linalg.vecdot(flat, flat)


def input_mix(state: MhcBuffers, rows: slice, columns: slice) -> None:
    summed = state.pre[rows, None].float() @ state.stream_tile(rows, columns)
    state.block_input[rows, columns] = summed[:, 0]


def rms_norm(state: MhcBuffers, rows: slice, columns: slice) -> None:
    summed = state.block_input[rows].float()
    scale = torch.rsqrt(summed.square().mean(1) + state.options.norm_eps)
    state.norm_scale[rows] = scale
    state.block_input[rows] = (summed * scale[:, None]).mul_(state.norm_weight.float())


STEPS = {step.__name__: step for step in (post_mix, projection, input_mix, rms_norm)}
