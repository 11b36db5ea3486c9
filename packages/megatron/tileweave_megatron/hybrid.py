"""HybridModel's stacks, which wrap each of their layers in an mHC module that no spec can name."""

from dataclasses import replace
from typing import Any

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.layers.hybrid_hyper_connection import HyperConnectionHybridLayer
from megatron.core.models.hybrid.layers.utils import MoELayerConfig, get_custom_layer_type
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionLayer
from megatron.core.transformer.transformer_layer import MoETransformerLayer
from torch import Tensor

from tileweave_adapters.modules import why_not_plain
from tileweave_adapters.report import warn_once
from tileweave_megatron import norms, shifted
from tileweave_megatron.dispatch import swap_moe
from tileweave_megatron.mhc import (
    FusedHyperConnection,
    LayerPosition,
    PendingWrite,
    Streams,
    checkpoint_of,
    needs_stock_call,
)
from tileweave_megatron.options import Options
from tileweave_megatron.settings import check_settings, why_megatrons_experts, why_megatrons_mhc
from tileweave_megatron.summary import log_swap


def prepare_stack(
    layers: HybridStackSubmodules, config: TransformerConfig, options: Options
) -> HybridStackSubmodules:
    """Checks the settings, logs the swap, and returns the layers with their experts swapped."""
    check_settings(config, options, is_hybrid=True)
    moe_layer = layers.moe_layer and swap_moe(layers.moe_layer, config, options)
    log_swap(filter(None, [moe_layer]), config, options)
    return replace(layers, moe_layer=moe_layer)


class TileweaveHybridStack(HybridStack):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: HybridStackSubmodules,
        *,
        options: Options,
        **keywords: Any,
    ) -> None:
        super().__init__(config, prepare_stack(submodules, config, options), **keywords)
        if options.shifted:
            shifted.widen_pipeline_messages(config)
        self.fuse_mhc(config, options)
        for layer in self.layers if not why_megatrons_experts(config, options) else ():
            layer = getattr(layer, "inner_layer", layer)
            if getattr(layer, "is_moe_layer", False) and type(layer.config) is not MoELayerConfig:
                warn_once("a MoE layer is outside the spec's moe_layer slot", "it stays Megatron's")

    def fuse_mhc(self, config: TransformerConfig, options: Options) -> None:
        is_fused = config.enable_mhc_connections and not why_megatrons_mhc(config, options)
        self._fused = [_FusedLayer(layer, options) for layer in self.layers if is_fused]
        for layer, fused in zip(self.layers, self._fused, strict=False):
            fused.choose(layer, LayerPosition(index_in_stage=0, num_layers=1))

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """A layer takes and returns tensors if it or its mHC has a hook or a wrapper."""
        observed = [_is_observed(layer) for layer in self.layers] if self._fused else []
        # Context parallelism moves the streams between layouts, so each layer stands alone.
        needs_tensors = self.cp_group.size() > 1
        for index, (layer, fused) in enumerate(zip(self.layers, self._fused, strict=False)):
            is_observed = needs_tensors or any(observed[index : index + 2])
            fused.choose(layer, LayerPosition(index, len(self.layers), is_observed))
        return super().forward(*args, **keywords)


class TileweavePredictionLayer(MultiTokenPredictionLayer):
    """Megatron builds a plain HybridStack here, which becomes one of ours."""

    def __init__(
        self,
        config: TransformerConfig,
        *,
        options: Options,
        hybrid_submodules: HybridStackSubmodules,
        **keywords: Any,
    ) -> None:
        layers = prepare_stack(hybrid_submodules, config, options)
        super().__init__(config, hybrid_submodules=layers, **keywords)
        self.mtp_model_layer.__class__ = TileweaveHybridStack
        self.mtp_model_layer.fuse_mhc(config, options)


def _is_observed(layer: Any) -> bool:
    return bool(
        why_not_plain("the layer", layer, HyperConnectionHybridLayer)
        or why_not_plain("its mHC", layer.hyper_connection, _HybridHyperConnection)
    )


class _FusedLayer:
    """One layer's hyper-connection, and the norm that begins the layer inside it."""

    def __init__(self, layer: HyperConnectionHybridLayer, options: Options) -> None:
        self.connection = _HybridHyperConnection.adopt(layer.hyper_connection, options)
        self.inner, self.norm_slot = layer.inner_layer, _norm_slot(layer)
        if self.norm_slot:
            self.inner.__class__ = self.kind = _WITH_FUSED_NORM[type(self.inner)]
            # A fused norm keeps one H-wide tensor for the backward, as a recomputed norm does.
            self.inner.recompute_pre_mlp_layernorm = False
            self.inner.mhc_checkpoint_pre_mlp_layernorm = False

    def choose(self, layer: Any, position: LayerPosition) -> None:
        """Hooks and wrappers come and go, so this runs before each forward of the stack."""
        self.connection.position = position
        is_called = needs_stock_call(layer.hyper_connection, _HybridHyperConnection)
        if self.norm_slot:
            norm = getattr(self.inner, self.norm_slot)
            is_called |= bool(why_not_plain("the inner layer", layer.inner_layer, self.kind))
            self.inner.input_is_normed = is_fused = not is_called and norms.can_fuse(norm)
            object.__setattr__(self.connection, "fused_norm", norm if is_fused else None)


def _norm_slot(layer: HyperConnectionHybridLayer) -> str | None:
    """Only a layer of one sublayer gives Megatron its output without adding its input."""
    inner = layer.inner_layer
    if type(inner) not in _WITH_FUSED_NORM or get_custom_layer_type(inner.config):
        return None
    if layer._is_attention_graph_split():  # The norm is in the graph, and mHC is not.
        return None
    parts = ("input_layernorm", "self_attention", "cross_attention", "pre_mlp_layernorm", "mlp")
    used = tuple(name for name in parts if not isinstance(getattr(inner, name), IdentityOp))
    is_single = used in (parts[:2], parts[3:])
    return used[0] if is_single and norms.is_rms_norm(getattr(inner, used[0])) else None


class _SkipsNorm(TransformerLayer):
    input_is_normed = False

    def _run_input_layernorm(self, hidden: Tensor, **keywords: Any) -> tuple[Tensor, Tensor, Any]:
        if not self.input_is_normed:
            return super()._run_input_layernorm(hidden, **keywords)
        self.attn_norm_manager = self.off_interface(False, hidden, "attn_norm")
        self._input_layernorm_checkpoint_active = False
        return hidden, hidden, ()

    def _pre_mlp_layernorm_and_residual(
        self, hidden: Tensor, **keywords: Any
    ) -> tuple[Tensor, Tensor, Any]:
        if not self.input_is_normed:
            return super()._pre_mlp_layernorm_and_residual(hidden, **keywords)
        self.mlp_norm_manager = None
        return hidden, hidden, ()


_WITH_FUSED_NORM = {
    kind: type(kind.__name__, (_SkipsNorm, kind), {})
    for kind in (TransformerLayer, MoETransformerLayer, MLPLayer)
}


class _HybridHyperConnection(FusedHyperConnection):
    """Puts its write off, so that the next layer's read does it."""

    position: LayerPosition

    def fused_h_res_h_post_bda(
        self,
        h_res: Any,
        streams: Streams | Tensor,
        h_post: Any,
        output_with_bias: tuple[Tensor, Tensor | None],
        dropout_prob: float,
        manager: Any = None,
        **_: Any,
    ) -> Tensor | PendingWrite:
        state = streams if isinstance(streams, Streams) else (streams, h_res, h_post)
        checkpoint = checkpoint_of(manager)
        pending = self.write(output_with_bias, state, dropout_prob, checkpoint)
        return self.layer_output(pending, self.position, checkpoint)
