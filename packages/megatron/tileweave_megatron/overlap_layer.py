"""The mHC layer under `overlap_moe_expert_parallel_comm`, whose schedule knows of no streams.

That schedule bypasses the block and the layer's forward. Of a MoE layer it calls
`_forward_attention`, gives the result to `pre_mlp_layernorm`, and later gives the same tensor to
`mlp_bda` as the residual. So that tensor holds the MLP's input, the streams and their two mixes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from torch import Tensor, nn

from tileweave_adapters.report import warn_once
from tileweave_megatron import packing
from tileweave_megatron.layer import TileweaveLayer


class OverlapLayer(TileweaveLayer):
    offload_attn_norm: bool
    offload_mlp_norm: bool
    _runs_whole = False  # As in evaluation, where the block opens and closes the streams.

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.mlp_bda = self._writer
        if self.offload_attn_norm or self.offload_mlp_norm:
            warn_once("mHC is set beside overlap_moe_expert_parallel_comm", "no norm is offloaded")
        self.offload_attn_norm = self.offload_mlp_norm = False
        if self.is_moe_layer:
            self.pre_mlp_layernorm.register_forward_pre_hook(
                partial(_take_input, self.config.hidden_size)
            )

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._runs_whole = True
        try:
            return super().__call__(*args, **keywords)
        finally:
            self._runs_whole = False

    def _is_observed(self) -> bool:
        return True

    def _calls_mlp_norm(self) -> bool:
        return self.is_moe_layer

    def _forward_attention(self, hidden: Tensor, /, *args: Any, **keywords: Any) -> tuple[Any, Any]:
        if self._runs_whole:
            return super()._forward_attention(hidden, *args, **keywords)
        if self.layer_number == 1:
            hidden = HyperConnectionModule.input_expand(
                hidden, self.config.mhc_num_residual_streams
            )
        pending, context = super()._forward_attention(hidden, *args, **keywords)
        if not self.is_moe_layer:
            return pending.finish(), context
        block_input, state = self._read_residual_connection(
            self.residual_read_mlp, pending, is_mlp=True, recompute_context=None
        )
        residual, _, post_mix, residual_mix = self.mlp_hyper_connection.streams_of(state)
        mix = torch.cat([post_mix, residual_mix.flatten(-2)], dim=-1)
        return packing.pack(block_input, residual.flatten(-2), mix=mix), context

    def _writer(self, training: bool, fused: bool) -> Callable[..., Tensor]:
        return self._write

    def _write(self, output: tuple[Tensor, None], packed: Tensor, dropout: float) -> Tensor:
        n, width = self.config.mhc_num_residual_streams, self.config.hidden_size
        _, residual, mix = packing.unpack(packed, width, n * width)
        if not self.config.mhc_keep_mappings_in_fp32:
            mix = mix.to(residual.dtype)
        state = (residual, mix[..., n:].unflatten(-1, (n, n)), mix[..., :n])
        hidden = self.mlp_hyper_connection.write(output, state, dropout).finish()
        if self.layer_number == self.config.num_layers:
            return HyperConnectionModule.output_contract(hidden, n)
        return hidden


def _take_input(width: int, norm: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0][..., :width].contiguous()
