"""Compiles a chain's Triton kernels ahead of time."""

from typing import Any

import torch
from torch import Tensor

from tileweave.mhc import signature
from tileweave.mhc.checks import Settings, checked_settings
from tileweave.tensors import check_counts
from tileweave_kernels.common.mhc import MhcInputs


def precompile_mhc(
    num_tokens: int,
    hidden_size: int,
    num_streams: int = 4,
    *,
    dtype: torch.dtype,
    shifted: bool = False,
    norm: bool = True,
    norm_dtype: torch.dtype | None = None,
    **keywords: Any,
) -> None:
    """Compiles both passes of a chain's opening, boundaries, lone post-mix and closing.

    Call it inside `tileweave_kernels.triton.offline.compile_only`. `keywords` are `mega_mhc`'s.
    The kernels serve every token count.
    """
    check_counts(num_tokens=num_tokens, hidden_size=hidden_size, num_streams=num_streams)
    keywords["backend"] = "triton"
    settings = checked_settings(**keywords)
    n, mix_dtype = num_streams, dtype if settings.options.round_mixes else torch.float32

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    inner = MhcInputs(
        empty(num_tokens, hidden_size, dtype=dtype),
        empty(num_tokens, n, hidden_size, dtype=dtype),
        empty(num_tokens, n, dtype=mix_dtype) if shifted else None,
        empty(num_tokens, n, dtype=mix_dtype),
        empty(num_tokens, n, n, dtype=mix_dtype),
        empty(n * (n + 2), n * hidden_size),
        empty(3),
        empty(n * (n + 2)),
        empty(hidden_size, dtype=norm_dtype or dtype) if norm else None,
    )
    opening = inner._replace(
        previous_output=None, previous_post_mix=None, previous_residual_mix=None
    )
    closing = inner._replace(phi=None, alpha=None, bias=None, norm_weight=None)
    # The weights that open a shifted chain, or average a classic one, are FP32 in any case.
    weights = empty(num_tokens, n)
    forms = [inner, opening, closing, closing._replace(previous_pre_mix=None)]
    forms.append((opening if shifted else closing)._replace(previous_pre_mix=weights))
    for inputs in forms:
        _both_passes(inputs, settings)


def _both_passes(inputs: MhcInputs, settings: Settings) -> None:
    new_residual, pre_mix, *others, statistics = signature.run(inputs, settings)
    shifted = inputs.previous_pre_mix is not None
    # Nothing reads a classic chain's pre mix, nor the streams after their last sum.
    rest = (pre_mix if shifted else None, *others, new_residual, pre_mix, statistics)
    streams = None if shifted and inputs.phi is None else inputs.residual
    signature.run((*inputs, streams, *rest), settings)
    if inputs.previous_output is None:  # Its caller may go on with the residual that it passed in.
        signature.run((*inputs, None, *rest), settings)
