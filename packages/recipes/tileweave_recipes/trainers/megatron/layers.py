"""What Megatron's local spec lacks, or has only in a slow form, without Transformer Engine.

Stock and Tileweave models both use them.
"""

from dataclasses import replace
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    TransformerLayer,
    multi_latent_attention,
)
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn

from tileweave_recipes.trainers.attention import causal_attention


def _allow_latent_attention() -> None:
    """Megatron tests for a class of Transformer Engine's, under a name that is None without it."""
    if multi_latent_attention.QuantizedTensor is None:
        multi_latent_attention.QuantizedTensor = ()


def rms_norm(*, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> nn.RMSNorm:
    """Megatron's own wrapper of this norm refuses sequence parallelism."""
    norm = nn.RMSNorm(hidden_size, eps)
    # The tag has Megatron sum the gradient over the ranks that hold parts of a sequence.
    norm.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return norm


class CausalAttention(nn.Module):
    """Torch's fused attention. Megatron's local one stores every score."""

    def __init__(self, *, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, lengths: Tensor | None, *_: Any, **__: Any
    ) -> Tensor:
        """Each is [s, b, heads, d], and the result [s, b, heads * d].

        `lengths` are those of `run_lengths`, which Megatron hands on in place of a mask.
        """
        lengths = lengths if lengths is not None and lengths.ndim == 1 else None
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        if query.is_cpu:  # The CPU kernel gains more from dense inputs than the copies cost.
            query, key, value = (part.contiguous() for part in (query, key, value))
        result = causal_attention(query, key, value, lengths, self.scale)
        return result.permute(2, 0, 1, 3).flatten(2).contiguous()


def stock_layer_spec(config: TransformerConfig, has_experts: bool) -> ModuleSpec:
    if config.multi_latent_attention:
        _allow_latent_attention()
    layer = get_gpt_layer_local_submodules(
        num_experts=config.num_moe_experts if has_experts else None,
        multi_latent_attention=config.multi_latent_attention,
        qk_layernorm=config.qk_layernorm,
        normalization="RMSNorm",
    )
    if has_experts and config.moe_grouped_gemm:
        layer.mlp = get_moe_module_spec(use_te=True, num_experts=config.num_moe_experts)
    attention = layer.self_attention.submodules
    attention.core_attention = CausalAttention
    for slot in ("q_layernorm", "k_layernorm", "kv_layernorm"):
        if getattr(attention, slot, IdentityOp) is not IdentityOp:
            setattr(attention, slot, rms_norm)
    layer = replace(layer, input_layernorm=rms_norm, pre_mlp_layernorm=rms_norm)
    if not config.enable_mhc_connections:
        return ModuleSpec(TransformerLayer, submodules=layer)
    layer.self_attention_hyper_connection = layer.mlp_hyper_connection = HyperConnectionModule
    return ModuleSpec(HyperConnectionTransformerLayer, submodules=layer)
