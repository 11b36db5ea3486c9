"""HybridModel's stack, which wraps each of its layers in an mHC module that no spec can name."""

from typing import Any

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.layers.hybrid_hyper_connection import HyperConnectionHybridLayer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.residual_recompute import ResidualStreamRecomputeContext
from torch import Tensor

from tileweave_adapters.modules import why_not_plain
from tileweave_adapters.report import Report
from tileweave_megatron import shifted
from tileweave_megatron.experts import RoutedExperts
from tileweave_megatron.mhc import (
    Checkpoint,
    FusedHyperConnection,
    LayerPosition,
    PendingWrite,
    Streams,
    needs_stock_call,
)
from tileweave_megatron.options import Options
from tileweave_megatron.settings import check_settings, why_megatrons_mhc
from tileweave_megatron.stock_experts import StockExperts


class TileweaveHybridStack(HybridStack):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: HybridStackSubmodules,
        *,
        options: Options,
        **keywords: Any,
    ) -> None:
        check_settings(config, options, is_hybrid=True)
        super().__init__(config, submodules, **keywords)
        self._connections: list[_HybridHyperConnection] = []
        if config.enable_mhc_connections and not why_megatrons_mhc(config):
            self._connections = [
                _HybridHyperConnection.adopt(layer.hyper_connection, options)
                for layer in self.layers
            ]
        if options.shifted:
            shifted.widen_pipeline_messages(config)
        self._report().log()

    def _report(self) -> Report:
        report = Report("tileweave_megatron")
        for name, module in self.named_modules():
            if isinstance(getattr(module, "experts", None), RoutedExperts | StockExperts):
                report.swapped["MoE layers"] += 1
            elif isinstance(module, FusedHyperConnection):
                report.swapped["mHC layers"] += 1
            elif isinstance(module, BaseMoELayer):
                report.leave(name, "the spec's moe_layer slot does not name it as MoELayer")
        if self._connections and self.config.mtp_num_layers and self.post_process:
            report.leave("the multi-token prediction layers' mHC", "Megatron builds their stack")
        return report

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """A layer takes and returns tensors if it or its mHC has a hook or a wrapper."""
        observed = [_is_observed(layer) for layer in self.layers] if self._connections else []
        # Context parallelism moves the streams between layouts, so each layer stands alone.
        needs_tensors = self.cp_group.size() > 1
        for index, connection in enumerate(self._connections):
            is_observed = needs_tensors or any(observed[index : index + 2])
            connection.position = LayerPosition(index, len(self.layers), is_observed)
            slot = self.layers[index].hyper_connection
            connection.gets_stock_call = needs_stock_call(slot, _HybridHyperConnection)
        return super().forward(*args, **keywords)


def _is_observed(layer: Any) -> bool:
    return bool(
        why_not_plain("the layer", layer, HyperConnectionHybridLayer)
        or why_not_plain("its mHC", layer.hyper_connection, _HybridHyperConnection)
    )


class _HybridHyperConnection(FusedHyperConnection):
    """Answers the wrapper's two calls. It hands what the first returns to the second, unread."""

    position = LayerPosition(
        index_in_stage=0, num_layers=1
    )  # Until the stack's forward says where it is.
    gets_stock_call = False

    def forward(
        self, hidden: Tensor | PendingWrite, mhc_recompute_manager: Any = None, **keywords: Any
    ) -> tuple[Any, ...]:
        if self.gets_stock_call:
            return super().forward(hidden, mhc_recompute_manager, **keywords)
        block_input, streams = self.read(hidden, checkpoint=_checkpoint(mhc_recompute_manager))
        return block_input, None, None, streams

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
        pending = self.write(output_with_bias, state, dropout_prob, _checkpoint(manager))
        return self.layer_output(pending, self.position)


def _checkpoint(manager: Any) -> Checkpoint | None:
    return manager and ResidualStreamRecomputeContext(manager, is_block_end=False).checkpoint
