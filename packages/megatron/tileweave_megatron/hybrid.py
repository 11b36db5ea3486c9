"""HybridModel's stack, which wraps each of its layers in an mHC module that no spec can name."""

from typing import Any

from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.residual_recompute import ResidualStreamRecomputeContext
from torch import Tensor

from tileweave_megatron import shifted
from tileweave_megatron.mhc import Boundary, Checkpoint, PendingWrite, Place, Streams
from tileweave_megatron.options import Options
from tileweave_megatron.settings import check_settings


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
        if not config.enable_mhc_connections:
            return
        if options.shifted:
            shifted.widen_pipeline_messages(config)
        for index, layer in enumerate(self.layers):
            boundary = _HybridBoundary.adopt(layer.hyper_connection, options)
            # Context parallelism moves the streams between layouts, so each layer stands alone.
            boundary.place = (
                Place(index, len(self.layers)) if self.cp_group.size() == 1 else Place(0, 1)
            )


class _HybridBoundary(Boundary):
    """Answers the wrapper's two calls. It hands what the first returns to the second, unread."""

    place: Place

    def forward(
        self, hidden: Tensor | PendingWrite, mhc_recompute_manager: Any = None, **_: Any
    ) -> tuple[Tensor, None, None, Streams]:
        block_input, streams = self.read(hidden, checkpoint=_checkpoint(mhc_recompute_manager))
        return block_input, None, None, streams

    def fused_h_res_h_post_bda(
        self,
        h_res: None,
        streams: Streams,
        h_post: None,
        output_with_bias: tuple[Tensor, Tensor | None],
        dropout_prob: float,
        manager: Any = None,
        **_: Any,
    ) -> Tensor | PendingWrite:
        pending = self.write(output_with_bias, streams, dropout_prob, _checkpoint(manager))
        return self.hand_on(pending, self.place)


def _checkpoint(manager: Any) -> Checkpoint | None:
    return manager and ResidualStreamRecomputeContext(manager, is_block_end=False).checkpoint
