"""The boundary's public functions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave.mhc.autograd import autocast, boundary, gradients
from tileweave.mhc.checks import Settings, check_inputs, checked_settings
from tileweave.tensors import check_dense
from tileweave.tracing import remembered
from tileweave_kernels.common.mhc import MhcInputs


class MhcCache(NamedTuple):
    """What `MegaMhcGrad` needs from a forward. Its fields are not part of the API."""

    new_residual: Tensor
    pre_mix: Tensor
    statistics: Tensor
    settings: Settings
    form: tuple[bool, ...]


def mega_mhc(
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
    token_tile: int | None = None,
    backend: str = "auto",
    launch: str = "auto",
    return_cache: bool = False,
) -> tuple[Any, ...]:
    """The boundary between two sublayers: finishes the last one and prepares the next.

    With n streams, hidden size H and K = n*n + 2n:

    Args:
        previous_output: [..., H]. None, along with the post and residual mixes, opens a chain.
        residual: [..., n, H], in BF16, FP16 or FP32.
        previous_pre_mix: [..., n] for the shifted form, None for the classic form.
        previous_post_mix: [..., n].
        previous_residual_mix: [..., n, n]; entry [j, i] carries stream j into stream i.
        phi, alpha, bias: [K, n*H], [3] and [K], in FP32.
        norm_weight: [H], or None to leave `block_input` unnormalised.
        hc_eps: added to the pre mix and to Sinkhorn's entries and divisors.
        norm_eps: the RMSNorm's epsilon.
        num_iters: Sinkhorn iterations, from 1 to 1000.
        projection_eps: the epsilon that normalises the projection; None means `norm_eps`.
        eps_inside_sqrt: False adds `projection_eps` to the RMS instead of the mean square.
        round_mixes: rounds the three mixes to the residual's dtype and returns them in it.
        token_tile: the most tokens in a tile of the streams; None lets the plan choose.
        backend: "auto", or the name of a backend.
        launch: "megakernel" asks the `npu` backend for one launch a pass.
        return_cache: appends what `MegaMhcGrad` needs to the results.

    Returns:
        new_residual, pre_mix, post_mix, residual_mix and block_input.
    """
    maths = (hc_eps, norm_eps, num_iters, projection_eps, eps_inside_sqrt, round_mixes)
    settings = remembered(checked_settings, *maths, token_tile, backend, launch)
    mixes = (previous_pre_mix, previous_post_mix, previous_residual_mix)
    inputs = (previous_output, residual, *mixes, phi, alpha, bias, norm_weight)
    if phi is None:  # Below, that would mean the end of a chain.
        check_inputs(MhcInputs(*inputs))
    *results, statistics = boundary(inputs, settings)
    if return_cache:
        form = tuple(x is None for x in inputs)
        results.append(
            MhcCache(results[0].detach(), results[1].detach(), statistics, settings, form)
        )
    return tuple(results)


def mhc_post_mix(
    previous_output: Tensor,
    residual: Tensor,
    previous_post_mix: Tensor,
    previous_residual_mix: Tensor,
    *,
    backend: str = "auto",
    launch: str = "auto",
) -> Tensor:
    """Finishes a sublayer and prepares none: `mega_mhc`'s `new_residual` alone."""
    if previous_output is None:
        raise TypeError("previous_output is None; pass the output of the sublayer to finish")
    state = (previous_output, residual, None, previous_post_mix, previous_residual_mix)
    settings = remembered(_settings_for, backend, launch)
    return boundary((*state, None, None, None, None), settings)[0]


def _settings_for(backend: str, launch: str) -> Settings:
    return checked_settings(backend=backend, launch=launch)


class MegaMhcGrad:
    """The fused backward of `mega_mhc`, for schedules that drive the backward by hand.

    It takes the five output gradients (None counts as zero), the forward's nine inputs, and the
    cache from `return_cache=True`, which also carries the forward's keywords. It returns nine
    gradients in input order, with None where the input was None. Autograd runs the same code.
    """

    def __call__(
        self,
        grad_new_residual: Tensor | None,
        grad_pre_mix: Tensor | None,
        grad_post_mix: Tensor | None,
        grad_residual_mix: Tensor | None,
        grad_block_input: Tensor | None,
        previous_output: Tensor | None,
        residual: Tensor,
        previous_pre_mix: Tensor | None,
        previous_post_mix: Tensor | None,
        previous_residual_mix: Tensor | None,
        phi: Tensor,
        alpha: Tensor,
        bias: Tensor,
        norm_weight: Tensor | None,
        cache: MhcCache,
    ) -> tuple[Any, ...]:
        if not isinstance(cache, MhcCache):
            raise TypeError(
                f"cache is a {type(cache).__name__}; pass the last result of "
                "mega_mhc(..., return_cache=True)"
            )
        mixes = (previous_pre_mix, previous_post_mix, previous_residual_mix)
        grads = (
            grad_new_residual,
            grad_pre_mix,
            grad_post_mix,
            grad_residual_mix,
            grad_block_input,
        )
        with torch.no_grad():
            inputs = MhcInputs(
                *autocast((previous_output, residual, *mixes, phi, alpha, bias, norm_weight))
            )
            _check_cache(cache, inputs)
            streams = None if previous_output is None else cache.new_residual
            given = (*inputs, *grads, streams, cache.pre_mix, cache.statistics)
            return tuple(gradients(given, cache.settings))


def _check_cache(cache: MhcCache, inputs: MhcInputs) -> None:
    if cache.form != tuple(x is None for x in inputs):
        raise ValueError(
            "cache is from a forward in which other inputs were None; pass that forward's inputs"
        )
    check_dense("residual", inputs.residual)
    ours, theirs = (
        f"{list(x.shape)}, {x.dtype}, {x.device}" for x in (inputs.residual, cache.new_residual)
    )
    if ours != theirs:
        raise ValueError(
            f"cache is for a residual of {theirs}, not {ours}; pass the cache of these inputs"
        )
