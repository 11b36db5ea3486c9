"""What a backend provides for the mHC boundary.

T tokens, n streams, H hidden size, K = n*n + 2n logits. Every tensor here is contiguous.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tileweave_plan import Direction, Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc.graph import MhcSpec


class MhcOptions(NamedTuple):
    """The settings that change results."""

    hc_eps: float = 1e-6
    norm_eps: float = 1e-6
    num_iters: int = 20
    projection_eps: float = 1e-6
    eps_inside_sqrt: bool = True
    round_mixes: bool = False


class MhcInputs(NamedTuple):
    """The nine inputs, or their gradients. What a form does not use is None."""

    previous_output: Tensor | None  # [T, H]
    residual: Tensor  # [T, n, H]
    previous_pre_mix: Tensor | None  # [T, n]
    previous_post_mix: Tensor | None  # [T, n]
    previous_residual_mix: Tensor | None  # [T, n, n]
    phi: Tensor | None  # [K, n * H]
    alpha: Tensor | None  # [3]
    bias: Tensor | None  # [K]
    norm_weight: Tensor | None  # [H]


class MhcOutputs(NamedTuple):
    """The five results, or their gradients."""

    new_residual: Tensor | None  # [T, n, H]
    pre_mix: Tensor | None  # [T, n]
    post_mix: Tensor | None  # [T, n]
    residual_mix: Tensor | None  # [T, n, n]
    block_input: Tensor | None  # [T, H]


class MhcSaved(NamedTuple):
    """What the forward leaves for the backward. Only `statistics` is not an input or a result."""

    streams: Tensor  # new_residual, which is `residual` itself where a chain opens
    pre: Tensor | None  # the weights of the input mix: pre_mix, or previous_pre_mix if shifted
    statistics: Tensor | None  # [T, K + 2] FP32: projected, square_sum, norm_scale


class MhcKernels(Protocol):
    """Runs mHC plans, for one token or more. The caller allocates what they write."""

    def plan(self, spec: MhcSpec, direction: Direction, device: torch.device) -> Plan[MhcSpec]:
        """The plan that this backend wants for `spec`."""

    def forward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        outputs: MhcOutputs,
        saved: MhcSaved,
    ) -> None:
        """Writes `outputs` and `saved.statistics`."""

    def backward(
        self,
        plan: Plan[MhcSpec],
        options: MhcOptions,
        inputs: MhcInputs,
        saved: MhcSaved,
        grad_outputs: MhcOutputs,
        grad_inputs: MhcInputs,
    ) -> None:
        """Writes `grad_inputs`. Of a form's `grad_outputs`, all but block_input may be None."""


def spec_of(inputs: MhcInputs, num_tokens: int, token_tile: int | None = None) -> MhcSpec:
    residual = inputs.residual
    _, num_streams, hidden_size = residual.shape
    return _spec(
        num_tokens,
        hidden_size,
        num_streams,
        shifted=inputs.previous_pre_mix is not None,
        norm=inputs.norm_weight is not None,
        opens=inputs.previous_output is None,
        closes=inputs.phi is None,
        dtype=residual.dtype,
        token_tile=token_tile,
    )


@lru_cache(PLANS_KEPT)
def _spec(*sizes: Any, dtype: torch.dtype, **form: Any) -> MhcSpec:
    return replace(MhcSpec(*sizes, **form), dtype=str(dtype).removeprefix("torch."))


def allocate_outputs(inputs: MhcInputs, options: MhcOptions) -> tuple[MhcOutputs, Tensor | None]:
    """Room for the results that this form computes, and for the statistics."""
    residual = inputs.residual
    num_tokens, n, hidden_size = residual.shape
    new_residual = block_input = None
    if inputs.previous_output is not None:
        new_residual = residual.new_empty(num_tokens, n, hidden_size)
    if inputs.phi is not None or inputs.previous_pre_mix is not None:
        block_input = residual.new_empty(num_tokens, hidden_size)
    if inputs.phi is None:
        return MhcOutputs(new_residual, None, None, None, block_input), None
    dtype = residual.dtype if options.round_mixes else torch.float32
    pre = residual.new_empty((num_tokens, n), dtype=dtype)
    post, mix = torch.empty_like(pre), pre.new_empty((num_tokens, n, n))
    statistics = residual.new_empty(num_tokens, n * (n + 2) + 2, dtype=torch.float32)
    return MhcOutputs(new_residual, pre, post, mix, block_input), statistics


def saved_of(inputs: MhcInputs, outputs: MhcOutputs, statistics: Tensor | None) -> MhcSaved:
    return MhcSaved(
        inputs.residual if outputs.new_residual is None else outputs.new_residual,
        outputs.pre_mix if inputs.previous_pre_mix is None else inputs.previous_pre_mix,
        statistics,
    )


BUFFER_NAMES = {
    "forward": (*MhcInputs._fields, *MhcSaved._fields, *MhcOutputs._fields),
    "backward": (
        *MhcInputs._fields,
        *MhcSaved._fields,
        *(f"grad_{name}" for name in (*MhcOutputs._fields, *MhcInputs._fields)),
    ),
}
"""What the plan calls a pass's tensors, in the order that `named_buffers` takes them."""


def named_buffers(
    inputs: MhcInputs,
    saved: MhcSaved,
    outputs: MhcOutputs,
    grad_inputs: MhcInputs | None = None,
) -> dict[str, Tensor | None]:
    """A pass's tensors under the plan's names. With `grad_inputs`, `outputs` are gradients."""
    names = BUFFER_NAMES["forward" if grad_inputs is None else "backward"]
    return dict(zip(names, (*inputs, *saved, *outputs, *(grad_inputs or ())), strict=True))
