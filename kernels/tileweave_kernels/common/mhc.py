"""A backend's side of the mHC boundary.

n streams, H hidden size, K = n*n + 2n logits. Tensors go by the names of `MhcInputs` and
`MhcOutputs`, and their gradients by those with "grad_" in front. Three more serve both passes:

    streams     new_residual, which is `residual` itself where a chain opens
    pre         the weights of the input mix: pre_mix, or previous_pre_mix if shifted
    statistics  [T, K + 2] in FP32: the projection, the sum of squares and the norm's scale

All have been checked, and are contiguous and aligned to 16 bytes. The T tokens may lie along any
number of leading axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileweave_plan import Direction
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


class MhcSignature(NamedTuple):
    """All that an executable depends on."""

    spec: MhcSpec
    options: MhcOptions
    direction: Direction
    device: torch.device
    dtypes: dict[str, torch.dtype]
    """Of the tensors that the pass has. A result's gradient is absent where it is zero, except
    that of block_input."""
    launch: str = "auto"


type MhcExecutable = Callable[[dict[str, Tensor], int], None]
"""Runs a pass on one token or more. It writes the results and statistics, or the gradients of the
inputs, which the caller has allocated."""


class MhcKernels(ABC):
    def lacks(self, spec: MhcSpec, device: torch.device) -> str | None:
        """What `spec` needs that these kernels do not have and what to do about it, or None."""
        return None

    def check_launch(self, spec: MhcSpec, device: torch.device, launch: str) -> None:
        """Raises `ValueError` if `spec` cannot be started in that way."""
        if launch == "megakernel":
            raise ValueError("for mHC, only backend='npu' has launch='megakernel'; use 'auto'")

    @abstractmethod
    def bind(self, signature: MhcSignature) -> MhcExecutable:
        """Plans a pass. It is called once for each signature."""
