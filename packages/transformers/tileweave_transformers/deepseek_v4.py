"""DeepSeek-V4's hyper-connections and their norms as `mega_mhc` calls.

The classes keep transformers' names, because device maps and FSDP policies look layers up by name.
"""

from typing import Any

from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

import tileweave


class DeepseekV4HyperConnection(stock.DeepseekV4HyperConnection):
    """Reads its weights inside its own call, which is where ZeRO-3 gathers them."""

    backend: str

    def forward(
        self,
        residual: Tensor,
        norm: stock.DeepseekV4RMSNorm,
        output: Tensor | None = None,
        post_mix: Tensor | None = None,
        residual_mix: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        return tileweave.mega_mhc(
            output,
            residual,
            None,
            post_mix,
            residual_mix,
            self.fn.float(),
            self.scale.float(),
            self.base.float(),
            norm.weight,
            hc_eps=self.hc_eps,
            norm_eps=norm.variance_epsilon,
            num_iters=self.hc_sinkhorn_iters,
            backend=self.backend,
        )


class DeepseekV4DecoderLayer(stock.DeepseekV4DecoderLayer):
    """Takes and returns the streams [B, S, n, H], so hooks and checkpointing see no change."""

    def forward(
        self, hidden_states: Tensor, input_ids: Tensor | None = None, **attention_inputs: Any
    ) -> Tensor:
        residual, _, *mixes, x = self.attn_hc(hidden_states, self.input_layernorm)
        x, _ = self.self_attn(hidden_states=x, **attention_inputs)
        residual, _, *mixes, x = self.ffn_hc(residual, self.post_attention_layernorm, x, *mixes)
        x = self.mlp(x, input_ids=input_ids)
        return tileweave.mhc_post_mix(x, residual, *mixes, backend=self.ffn_hc.backend)


def find_layers(model: nn.Module) -> list[nn.Module]:
    layers = []
    for name, layer in model.named_modules():
        if not isinstance(layer, stock.DeepseekV4DecoderLayer):
            continue
        if type(layer) not in (stock.DeepseekV4DecoderLayer, DeepseekV4DecoderLayer):
            raise ValueError(
                f"{name} is a {type(layer).__name__}, whose forward would be lost. Apply "
                "Tileweave to stock DeepseekV4DecoderLayer layers, before wrapping them."
            )
        if any("forward" in vars(module) for module in (layer, layer.attn_hc, layer.ffn_hc)):
            raise ValueError(
                f"{name} has a patched forward, as device_map gives it, which would hide ours. "
                "Load the model on one device, and call apply before dispatching it."
            )
        layers.append(layer)
    return layers


def convert(layer: stock.DeepseekV4DecoderLayer, backend: str) -> None:
    layer.__class__ = DeepseekV4DecoderLayer
    for connection in (layer.attn_hc, layer.ffn_hc):
        connection.__class__, connection.backend = DeepseekV4HyperConnection, backend
