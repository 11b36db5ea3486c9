"""Stock Megatron specs of each shape that the adapter must recognise."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from tileweave_megatron import dsv4
from tileweave_recipes.trainers.megatron.layers import rms_norm, stock_layer_spec
from tileweave_testing.megatron_stand_ins import FinalNorm, GroupedLinear


def _megatron(config, vp_stage=None):
    """Megatron's own choice of layers. It leaves the mHC slots for its user to fill."""
    use_engine = config.transformer_impl == "transformer_engine"
    block = get_gpt_decoder_block_spec(config, use_engine, vp_stage=vp_stage)
    if config.enable_mhc_connections:
        for layer in block.layer_specs:
            layer.module = HyperConnectionTransformerLayer
            layer.submodules.self_attention_hyper_connection = HyperConnectionModule
            layer.submodules.mlp_hyper_connection = HyperConnectionModule
    return block


def _layer(config, vp_stage=None):
    return stock_layer_spec(config, bool(config.num_moe_experts))


def _fused_norm(config, vp_stage=None):
    """With a norm that allows sequence parallelism."""
    num_layers = len(get_gpt_decoder_block_spec(config, False, vp_stage=vp_stage).layer_specs)
    return TransformerBlockSubmodules([_layer(config)] * num_layers, layer_norm=rms_norm)


def _built_in_norm(config, vp_stage=None):
    """As in Transformer Engine's specs, where the norm before attention is not the layer's."""
    block = _fused_norm(config, vp_stage)
    block.layer_specs[0].submodules.input_layernorm = IdentityOp
    return block


def _grouped(config, vp_stage=None):
    """Megatron's TEGroupedMLP, over stand-ins for its two linear layers."""
    with patch.object(config, "moe_grouped_gemm", False):
        block = _fused_norm(config, vp_stage)
    experts = partial(TEGroupedMLP, submodules=GroupedMLPSubmodules(GroupedLinear, GroupedLinear))
    block.layer_specs[0].submodules.mlp.keywords["submodules"].experts = experts
    return block


SPECS = {
    "grouped": _grouped,
    "megatron": _megatron,
    "layer": _layer,
    "fused_norm": _fused_norm,
    "built_in_norm": _built_in_norm,
}


def stack_spec(config):
    """Megatron's own stack spec needs Transformer Engine."""
    if config.experimental_attention_variant == "dsv4_hybrid":
        return dsv4.stack_spec(config)

    def half(has_experts, **absent):
        whole = stock_layer_spec(config, has_experts).submodules
        slots = {"self_attention_hyper_connection": IdentityOp, "mlp_hyper_connection": IdentityOp}
        return ModuleSpec(TransformerLayer, submodules=replace(whole, **slots, **absent))

    no_attention = {
        "input_layernorm": IdentityOp,
        "self_attention": IdentityOp,
        "self_attn_bda": IdentityFuncOp,
    }
    layers = HybridStackSubmodules(
        attention_layer=half(
            False, pre_mlp_layernorm=IdentityOp, mlp=IdentityOp, mlp_bda=IdentityFuncOp
        ),
        mlp_layer=half(False, **no_attention),
        moe_layer=half(True, **no_attention),
        final_norm=ModuleSpec(FinalNorm),
    )
    return ModuleSpec(HybridStack, submodules=layers)
