"""The buffers of one pass, under the names that the plan gives them."""

from typing import Any

import torch
from torch import Tensor

from tileweave_kernels.mhc_interface import MhcOptions
from tileweave_plan.mhc_graph import MhcSpec


class State:
    """Each buffer is an attribute, which is None where the form has no such buffer."""

    def __init__(self, spec: MhcSpec, options: MhcOptions, buffers: dict[str, Any]) -> None:
        self.spec, self.options = spec, options
        vars(self).update(buffers)
        self._grad_streams: dict[tuple[int, int], Tensor] = {}
        if not spec.closes:
            n = spec.num_streams
            self.projected = self.statistics[:, :-2]
            self.square_sum = self.statistics[:, -2]
            self.norm_scale = self.statistics[:, -1]
            self.phi = buffers["phi"].unflatten(1, (n, -1))
            self.logit_counts = [n, n, n * n]
            self.logit_alpha = torch.cat(
                [self.alpha[part].expand(count) for part, count in enumerate(self.logit_counts)]
            )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this pass has no buffer called {name!r}")

    def allocate_sums(self) -> None:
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

    def stream_tile(self, rows: slice, columns: slice) -> Tensor:
        return self.streams[rows, :, columns].float()

    def put_grad_streams(self, rows: slice, columns: slice, tile: Tensor) -> None:
        """The streams' gradient is large and short-lived, so only tiles in flight are held."""
        self._grad_streams[rows.start, columns.start] = tile

    def take_grad_streams(self, rows: slice, columns: slice) -> Tensor:
        tile = self._grad_streams.pop((rows.start, columns.start), None)
        if tile is None:
            return self.streams.new_zeros(self.streams[rows, :, columns].shape, dtype=torch.float32)
        return tile
