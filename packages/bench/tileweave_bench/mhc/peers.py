"""One whole mHC boundary, with its RMSNorm, as each contender computes it.

A builder takes the problem's inputs and returns a `Boundary` on leaves of its own, in the
dtypes and layouts that it prefers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from tileweave import mega_mhc
from tileweave_bench.harness.compilers import require_compiler, require_cuda
from tileweave_bench.mhc.problems import Boundary, MhcProblem
from tileweave_kernels.reference.mhc import sinkhorn_reference

_EPS, _NUM_ITERS = 1e-6, 20


def _leaves(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.detach().contiguous().requires_grad_() for x in tensors]


def _boundary(function: Callable[..., Any], leaves: list[Any], *others: Tensor) -> Boundary:
    return Boundary(partial(function, *leaves), [x for x in (*leaves, *others) if x is not None])


def _reorder(grads: Sequence[Tensor], transposed: bool) -> list[Tensor]:
    """For leaves that end with the residual mix, the norm's weight, phi, bias and three alphas."""
    *state, mix, weight, phi, bias = grads[:-3]
    if transposed:
        mix, phi = mix.mT, phi.T
    return [*state, mix, phi, torch.stack([*grads[-3:]]).flatten(), bias, weight]


def tileweave(inputs: MhcProblem, backend: str = "auto") -> Boundary:
    return _boundary(partial(mega_mhc, backend=backend), _leaves(*inputs))


def _plain(*inputs: Any) -> tuple[Tensor, ...]:
    """The mixes are broadcasts and sums, which a compiler fuses, not tiny batched products."""
    output, residual, previous_pre, previous_post, previous_mix, phi, alpha, bias, weight = inputs
    n = residual.shape[1]
    mixed = previous_post[:, :, None] * output[:, None]
    for source, weights in zip(residual.unbind(1), previous_mix.unbind(1), strict=True):
        mixed = mixed + weights[:, :, None] * source[:, None]
    streams = mixed.to(residual.dtype)
    flat = streams.flatten(1).float()
    projected = flat @ phi.T * torch.rsqrt(flat.square().mean(1, keepdim=True) + _EPS)
    parts, biases = projected.split([n, n, n * n], 1), bias.split([n, n, n * n])
    pre, post, mix = (alpha[part] * parts[part] + biases[part] for part in range(3))
    pre, post = pre.sigmoid() + _EPS, 2 * post.sigmoid()
    mix = sinkhorn_reference(mix.unflatten(1, (n, n)), _EPS, _NUM_ITERS)
    summed = ((pre if previous_pre is None else previous_pre)[:, :, None] * streams).sum(1)
    block_input = rms_norm(summed.to(streams.dtype), weight.shape, weight, _EPS)
    return streams, pre, post, mix, block_input


def compiled(inputs: MhcProblem) -> Boundary:
    require_compiler()
    return _boundary(torch.compile(_plain, fullgraph=True, dynamic=False), _leaves(*inputs))


def liger(inputs: MhcProblem) -> Boundary:
    """With `phi` in the activations' dtype, as Liger's own module holds it."""
    require_cuda(inputs.residual.device, "liger_kernel")
    from liger_kernel.transformers import functional

    def boundary(*leaves: Any) -> tuple[Tensor, ...]:
        output, residual, previous_pre, previous_post, previous_mix, weight, *parameters = leaves
        streams = functional.liger_mhc_post_res(residual, output, previous_post, previous_mix)
        pre, post, mix = functional.liger_mhc_coeffs(
            streams, *parameters, allow_fp32=True, tmax=_NUM_ITERS, pre_eps=_EPS
        )
        summed = functional.liger_mhc_pre(streams, pre if previous_pre is None else previous_pre)
        normed = functional.liger_rms_norm(summed, weight, _EPS, in_place=False)
        return streams, pre, post, mix, normed

    # Liger applies the residual mix untransposed.
    state = (*inputs[:4], inputs.previous_residual_mix.mT, inputs.norm_weight)
    phi = inputs.phi.T.to(inputs.residual.dtype)
    built = _boundary(boundary, _leaves(*state, phi, inputs.bias, *inputs.alpha))
    return built._replace(as_ours=partial(_reorder, transposed=True))


def megatron(inputs: MhcProblem, fused: bool) -> Boundary:
    """The steps of `HyperConnectionModule.forward`, on the mix that the form asks for."""
    if fused:
        require_cuda(inputs.residual.device, "megatron")
    require_compiler()
    from megatron.core.fusions.fused_mhc_kernels import is_cutile_available
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer import hyper_connection as stock

    _, n, hidden_size = inputs.residual.shape
    config = TransformerConfig(
        num_layers=1,
        hidden_size=hidden_size,
        num_attention_heads=1,
        enable_mhc_connections=True,
        mhc_num_residual_streams=n,
        use_fused_mhc=fused,
    )
    module = stock.HyperConnectionModule(config, 1).to(inputs.residual.device)
    alphas = dict(zip(("alpha_pre", "alpha_post", "alpha_res"), inputs.alpha[:, None], strict=True))
    module.load_state_dict({"mapping_proj.weight": inputs.phi, "bias": inputs.bias} | alphas)

    def boundary(*leaves: Any) -> tuple[Tensor, ...]:
        output, residual, previous_pre, previous_post, previous_mix, weight = leaves
        streams = module.fused_h_res_h_post_bda(
            previous_mix, residual.flatten(2), previous_post, (output, None), 0.0, True, True
        )
        mapped, summed, kept = stock.BroadcastTensorFused.apply(streams, stock.native_fused_add_3)
        pre, post, mix = module.compute_mappings(mapped)
        summed = module.aggregate(summed, pre if previous_pre is None else previous_pre)
        return kept, pre, post, mix, rms_norm(summed, weight.shape, weight, _EPS)

    state = [None if x is None else x[:, None].to(inputs.residual.dtype) for x in inputs[:5]]
    parameters = map(module.get_parameter, ("mapping_proj.weight", "bias", *alphas))
    built = _boundary(boundary, _leaves(*state, inputs.norm_weight), *parameters)
    note = "without cuTile, so its projection is not fused" * (fused and not is_cutile_available())
    return built._replace(as_ours=partial(_reorder, transposed=False), note=note)


def transformer_engine(inputs: MhcProblem) -> Boundary:
    """Its five Triton ops with their defaults, on streams that it keeps as [T, H, n]."""
    require_cuda(inputs.residual.device, "transformer_engine")
    ops = import_module("transformer_engine.pytorch.triton.mhc")
    num_tokens, n, hidden_size = inputs.residual.shape

    def boundary(*leaves: Any) -> tuple[Tensor, ...]:
        output, residual, previous_pre, previous_post, previous_mix, phi, alpha, bias, weight = (
            leaves
        )
        streams = ops.mhc_fused_expand_combine(
            output, None, previous_post, residual, previous_mix, n
        )
        projected, squares = ops.mhc_fused_projection(streams.view(num_tokens, -1), phi)
        pre, post, mix = ops.mhc_fused_scale(projected, alpha, bias, squares, n)
        mix = ops.mhc_fused_sinkhorn(mix.view(-1, 1, n, n), n, iters=_NUM_ITERS)
        weights = pre[:, None] if previous_pre is None else previous_pre
        summed = ops.mhc_fused_aggregate(streams, weights, n)
        return streams, pre, post, mix, rms_norm(summed, weight.shape, weight, _EPS)

    def as_ours(grads: Sequence[Tensor]) -> list[Tensor]:
        output, residual, *mixes, phi, alpha, bias, weight = grads
        phi = phi.view(-1, hidden_size, n).mT
        return [output, residual.mT, *mixes, phi, alpha, bias.flatten(), weight]

    state = inputs._replace(residual=inputs.residual.mT)[:5]
    phi = inputs.phi.view(-1, n, hidden_size).mT.flatten(1)
    parameters = (phi, inputs.alpha, inputs.bias[None], inputs.norm_weight)
    leaves = _leaves(*(x if x is None else x[:, None] for x in state), *parameters)
    return _boundary(boundary, leaves)._replace(as_ours=as_ours, streams_last=True)


PEERS: dict[str, Callable[[MhcProblem], Boundary]] = {
    "megatron": partial(megatron, fused=False),
    "megatron-fused": partial(megatron, fused=True),
    "liger": liger,
    "transformer_engine": transformer_engine,
    "compiled": compiled,
}
