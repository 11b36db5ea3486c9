"""The mHC boundary. Coefficients are computed in FP32, or in FP64 beside FP64 activations."""

import torch
from torch import Tensor


def post_mix_reference(
    previous_output: Tensor,
    residual: Tensor,
    previous_post_mix: Tensor,
    previous_residual_mix: Tensor,
) -> Tensor:
    wide = torch.promote_types(residual.dtype, torch.float32)
    with torch.autocast(residual.device.type, enabled=False):
        mixed = previous_residual_mix.to(wide).mT @ residual.to(wide)
    written = previous_post_mix.to(wide).unsqueeze(-1) * previous_output.to(wide).unsqueeze(-2)
    return (mixed + written).to(residual.dtype)


def sinkhorn_reference(logits: Tensor, hc_eps: float, num_iters: int) -> Tensor:
    matrix = logits.softmax(-1) + hc_eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + hc_eps)
    for _ in range(num_iters - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + hc_eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + hc_eps)
    return matrix


def mhc_reference(
    previous_output: Tensor | None,
    residual: Tensor,
    previous_pre_mix: Tensor | None,
    previous_post_mix: Tensor | None,
    previous_residual_mix: Tensor | None,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    norm_weight: Tensor | None,
    *,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    num_iters: int = 20,
    projection_eps: float | None = None,
    eps_inside_sqrt: bool = True,
    round_mixes: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """What `tileweave.mega_mhc` computes, from the same arguments."""
    dtype, n = residual.dtype, residual.shape[-2]
    wide = torch.promote_types(dtype, torch.float32)
    new_residual = residual
    if previous_output is not None:
        assert previous_post_mix is not None
        assert previous_residual_mix is not None
        new_residual = post_mix_reference(
            previous_output, residual, previous_post_mix, previous_residual_mix
        )
    streams = new_residual.to(wide)

    flat = streams.flatten(-2)
    eps = norm_eps if projection_eps is None else projection_eps
    if eps_inside_sqrt:
        scale = torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    else:
        scale = 1 / (flat.norm(dim=-1, keepdim=True) / flat.shape[-1] ** 0.5 + eps)
    with torch.autocast(residual.device.type, enabled=False):
        parts = (flat @ phi.to(wide).T * scale).split([n, n, n * n], -1)
    biases = bias.to(wide).split([n, n, n * n])
    logits = [alpha[index].to(wide) * parts[index] + biases[index] for index in range(3)]
    pre = logits[0].sigmoid() + hc_eps
    post = 2 * logits[1].sigmoid()
    mix = sinkhorn_reference(logits[2].unflatten(-1, (n, n)), hc_eps, num_iters)
    if round_mixes:
        pre, post, mix = pre.to(dtype), post.to(dtype), mix.to(dtype)

    weights = pre if previous_pre_mix is None else previous_pre_mix
    block_input = (weights.to(wide).unsqueeze(-1) * streams).sum(-2).to(dtype)
    if norm_weight is not None:
        summed = block_input.to(wide)
        normed = summed * torch.rsqrt(summed.square().mean(-1, keepdim=True) + norm_eps)
        block_input = (normed * norm_weight.to(wide)).to(dtype)
    return new_residual, pre, post, mix, block_input
