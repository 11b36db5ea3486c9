"""The buffers of one pass, under the names that the plan gives them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.common.mhc import MhcOptions, MhcOutputs
from tileweave_plan import Plan
from tileweave_plan.mhc.graph import MhcSpec

type TileFunction = Callable[[MhcBuffers, slice, slice], Tensor]


class MhcBuffers:
    """Each buffer is an attribute. A result's gradient is None where it is zero."""

    def __init__(
        self, plan: Plan[MhcSpec], options: MhcOptions, tensors: dict[str, Tensor], num_tokens: int
    ) -> None:
        spec = self.spec = plan.spec
        self.options, leading = options, tensors["residual"].dim() - 2
        for name, tensor in tensors.items():
            by_token = name.removeprefix("grad_") not in ("phi", "alpha", "bias", "norm_weight")
            setattr(
                self, name, tensor.view(num_tokens, *tensor.shape[leading:]) if by_token else tensor
            )
        if plan.direction == "backward":
            self._allocate_sums()
        elif not spec.closes:
            self.statistics.zero_()
        self._grad_streams: dict[tuple[int, int], Tensor] = {}
        self._tile: tuple[slice, slice] | None = None
        self._shared: dict[TileFunction, Tensor] = {}
        if not spec.closes:
            n = spec.num_streams
            self.projected = self.statistics[:, :-2]
            self.square_sum = self.statistics[:, -2]
            self.norm_scale = self.statistics[:, -1]
            self.phi = tensors["phi"].unflatten(1, (n, -1))
            self.logit_counts = [n, n, n * n]
            self.logit_alpha = torch.cat(
                [self.alpha[part].expand(count) for part, count in enumerate(self.logit_counts)]
            )

    def __getattr__(self, name: str) -> Any:
        if name.removeprefix("grad_") in MhcOutputs._fields:
            return None
        raise AttributeError(f"this pass has no buffer called {name!r}")

    def _allocate_sums(self) -> None:
        """The backward's FP32 buffers, at zero."""
        num_tokens, n, hidden_size = self.residual.shape
        num_logits = self.spec.num_logits
        shapes = {
            "pre_sums": (num_tokens, n),
            "post_sums": (num_tokens, n),
            "residual_mix_sums": (num_tokens, n, n),
        }
        if not self.spec.closes:
            shapes |= {
                "grad_projected": (num_tokens, num_logits),
                "stream_gain": (num_tokens,),
                "overlap": (num_tokens,),
                "phi_sums": (num_logits, n, hidden_size),
                "alpha_sums": (3,),
                "bias_sums": (num_logits,),
                "norm_weight_sums": (hidden_size,),
            }
        for name, shape in shapes.items():
            setattr(self, name, self.residual.new_zeros(shape, dtype=torch.float32))

    def shared(self, make: TileFunction, rows: slice, columns: slice) -> Tensor:
        """`make`'s result, computed once for the steps that run on one tile in a row. Read-only."""
        if (rows, columns) != self._tile:
            self._tile, self._shared = (rows, columns), {}
        if make not in self._shared:
            self._shared[make] = make(self, rows, columns)
        return self._shared[make]

    def stream_tile(self, rows: slice, columns: slice) -> Tensor:
        return self.shared(_wide_streams, rows, columns)

    def grad_streams(self, rows: slice, columns: slice, last: bool = False) -> Tensor:
        """The streams' gradient so far, to add into. Only the tiles in flight are held."""
        key = (rows.start, columns.start)
        if key not in self._grad_streams:
            if self.grad_new_residual is None:
                tile = torch.zeros_like(self.residual[rows, :, columns], dtype=torch.float32)
            else:
                tile = self.grad_new_residual[rows, :, columns].to(torch.float32, copy=True)
            self._grad_streams[key] = tile
        return self._grad_streams.pop(key) if last else self._grad_streams[key]


def _wide_streams(state: MhcBuffers, rows: slice, columns: slice) -> Tensor:
    return state.streams[rows, :, columns].float()
