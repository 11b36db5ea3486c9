"""Megatron's own DeepSeek-V4 layers, without the Transformer Engine that its stack spec needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.experimental_attention_variant import (
    csa,
    deepseek_v4_hybrid_attention,
)
from megatron.core.transformer.experimental_attention_variant.deepseek_v4_hybrid_attention_module_specs import (  # noqa: E501
    get_dsv4_hybrid_module_spec_for_backend,
)
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from tileweave_megatron.patching import replaced

__all__ = ["stack_spec", "stand_ins"]


@contextmanager
def stand_ins() -> Iterator[None]:
    """Build and run a model of `stack_spec` inside this. `cpu.enable` includes it."""
    with (
        replaced(deepseek_v4_hybrid_attention, "TELinear", _Linear),
        # The indexer rotates its queries and keys alike, which changes no score.
        replaced(csa, "rotate_activation", lambda x: x),
        replaced(mtp, "is_inference_column_parallel_linear", lambda module: False),
    ):
        yield


def stack_spec(config: TransformerConfig) -> ModuleSpec:
    """The stock stack for DeepSeek-V4's `HybridModel`, on torch's linear layers and norms.

    It has the layers W, C, H and E and the prediction layers. With `moe_grouped_gemm`, the experts
    are Transformer Engine's.
    """
    backend = _Backend()
    norm = backend.layer_norm(rms_norm=True)

    def layer(**parts: Any) -> ModuleSpec:
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    attention = layer(
        input_layernorm=norm,
        self_attention=get_dsv4_hybrid_module_spec_for_backend(config, backend),
        self_attn_bda=get_bias_dropout_add,
    )
    attention.submodules.self_attention.submodules.linear_o_group_proj = None  # Torch's `bmm`.
    experts = get_moe_module_spec(config.moe_grouped_gemm, config.num_moe_experts)
    parts = dict.fromkeys(("enorm", "hnorm", "layer_norm"), norm)
    parts |= dict.fromkeys(("eh_proj", "e_proj", "h_proj"), _Linear)
    prediction = ModuleSpec(
        mtp.MultiTokenPredictionLayer, submodules=mtp.MultiTokenPredictionLayerSubmodules(**parts)
    )
    layers = HybridStackSubmodules(
        csa_layer=attention,
        csa_qk_layernorm_layer=attention,
        moe_layer=layer(pre_mlp_layernorm=norm, mlp=experts, mlp_bda=get_bias_dropout_add),
        mtp_block_spec=mtp.MultiTokenPredictionBlockSubmodules([prediction]),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


class _Linear(ColumnParallelLinear):
    """For `TELinear`. V4's attention has no tensor parallelism, so a shard is the whole matrix."""

    def __init__(self, *args: Any, parallel_mode: str | None = None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A prediction layer's streams have a fourth axis, which Megatron's own layer refuses."""
        y, bias = super().forward(x.reshape(-1, 1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[-1]), bias


class _Backend(LocalSpecProvider):
    def linear(self) -> type:
        return _Linear
