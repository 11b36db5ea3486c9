"""The boundary as a module that owns its parameters."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from tileweave.mhc.autograd import boundary
from tileweave.mhc.checks import checked_settings
from tileweave.mhc.functional import mega_mhc
from tileweave.tensors import check_counts
from tileweave.tracing import remembered

_INITIAL_ALPHA = 0.01


class MegaMhc(nn.Module):
    """`mega_mhc` with its four parameters. The keywords from `hc_eps` on are that function's.

    `phi`, `alpha` and `bias` stay FP32 whatever the module is cast to; `dtype` is `norm_weight`'s.
    `norm=False` leaves the RMSNorm to the next sublayer.
    """

    # DeepSpeed and transformers read this when they cast a model.
    _keep_in_fp32_modules_strict: ClassVar[list[str]] = ["phi", "alpha", "bias"]

    def __init__(
        self,
        hidden_size: int,
        num_streams: int = 4,
        *,
        norm: bool = True,
        hc_eps: float = 1e-6,
        norm_eps: float = 1e-6,
        num_iters: int = 20,
        projection_eps: float | None = None,
        eps_inside_sqrt: bool = True,
        round_mixes: bool = False,
        token_tile: int | None = None,
        backend: str = "auto",
        launch: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size, num_streams=num_streams)
        self.hidden_size, self.num_streams = hidden_size, num_streams
        self._keywords: dict[str, Any] = {
            "hc_eps": hc_eps,
            "norm_eps": norm_eps,
            "num_iters": num_iters,
            "projection_eps": projection_eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "round_mixes": round_mixes,
            "token_tile": token_tile,
            "backend": backend,
            "launch": launch,
        }
        checked_settings(**self._keywords)

        def parameter(*shape: int, dtype: torch.dtype | None = torch.float32) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        num_logits = num_streams * (num_streams + 2)
        self.phi = parameter(num_logits, num_streams * hidden_size)
        self.alpha = parameter(3)
        self.bias = parameter(num_logits)
        self.norm_weight = parameter(hidden_size, dtype=dtype) if norm else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.phi)
        nn.init.constant_(self.alpha, _INITIAL_ALPHA)
        nn.init.zeros_(self.bias)
        if self.norm_weight is not None:
            nn.init.ones_(self.norm_weight)

    def forward(
        self,
        previous_output: Tensor | None,
        residual: Tensor,
        previous_pre_mix: Tensor | None,
        previous_post_mix: Tensor | None,
        previous_residual_mix: Tensor | None,
        *,
        return_cache: bool = False,
    ) -> tuple[Any, ...]:
        return mega_mhc(
            previous_output,
            residual,
            previous_pre_mix,
            previous_post_mix,
            previous_residual_mix,
            # No-ops, unless a framework has swapped in 16-bit storage, as ZeRO does.
            self.phi.float(),
            self.alpha.float(),
            self.bias.float(),
            self.norm_weight,
            return_cache=return_cache,
            **self._keywords,
        )

    def open(
        self, embedding: Tensor, shifted: bool = False
    ) -> tuple[None, Tensor, Tensor | None, None, None]:
        """The arguments of a chain's first call: the embedding [..., H] in every stream."""
        if embedding.shape[-1:] != (self.hidden_size,):
            raise ValueError(
                f"embedding has shape {list(embedding.shape)}; pass [..., {self.hidden_size}]"
            )
        shape = (*embedding.shape[:-1], self.num_streams)
        residual = embedding.unsqueeze(-2).expand(*shape, self.hidden_size).contiguous()
        pre_mix = None
        if shifted:
            pre_mix = embedding.new_zeros(shape, dtype=torch.float32)
            pre_mix[..., 0].fill_(1)
        return None, residual, pre_mix, None, None

    def close(
        self,
        previous_output: Tensor | None,
        residual: Tensor,
        previous_pre_mix: Tensor | None,
        previous_post_mix: Tensor | None,
        previous_residual_mix: Tensor | None,
    ) -> Tensor:
        """Finishes the last sublayer and sums the streams into [..., H], without a norm.

        A shifted chain weights them by `previous_pre_mix`. A classic one, given None, averages.
        """
        if previous_pre_mix is None and isinstance(residual, Tensor):
            share = 1 / self.num_streams
            previous_pre_mix = residual.new_full(residual.shape[:-1], share, dtype=torch.float32)
            if residual.shape[-2:-1] != (self.num_streams,):
                raise ValueError(
                    f"residual has shape {list(residual.shape)}; pass "
                    f"[..., {self.num_streams}, {self.hidden_size}]"
                )
        mixes = (previous_pre_mix, previous_post_mix, previous_residual_mix)
        settings = remembered(checked_settings, *self._keywords.values())
        return boundary((previous_output, residual, *mixes, None, None, None, None), settings)[4]

    def extra_repr(self) -> str:
        norm = self.norm_weight is not None
        return f"{self.hidden_size}, num_streams={self.num_streams}, norm={norm}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves the FP32 parameters and their gradients with the module, but never casts them."""
        parameters = (self.phi, self.alpha, self.bias)
        kept = [*parameters, *(parameter.grad for parameter in parameters)]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and any(tensor is other for other in kept):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)
