"""GPTModel's mHC layer, with each write, the next read and its norm in one call."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import CudaGraphModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tileweave_adapters.modules import why_not_plain
from tileweave_megatron import norms
from tileweave_megatron.mhc import (
    Checkpoint,
    FusedHyperConnection,
    LayerPosition,
    PendingWrite,
    Streams,
    needs_stock_call,
)
from tileweave_megatron.options import Options


class TileweaveLayer(HyperConnectionTransformerLayer):
    """Replaces the four steps of Megatron's layer that read and write the streams."""

    _is_checkpointed = False

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        layer_number: int = 1,
        *,
        options: Options,
        num_layers_in_stage: int | None,
        **keywords: Any,
    ) -> None:
        super().__init__(config, submodules, layer_number, **keywords)
        if num_layers_in_stage is None:
            vp_stage, pp_rank = keywords.get("vp_stage"), self.pg_collection.pp.rank()
            num_layers_in_stage = get_num_layers_to_build(config, vp_stage, pp_rank)
        self.position = LayerPosition(layer_number - 1, num_layers_in_stage)
        FusedHyperConnection.adopt(self.self_attention_hyper_connection, options)
        FusedHyperConnection.adopt(self.mlp_hyper_connection, options)
        # A fused norm keeps one H-wide tensor for the backward, as a recomputed norm does.
        self.recompute_input_layernorm &= not norms.is_rms_norm(self.input_layernorm)
        if not self._calls_mlp_norm():
            self.recompute_pre_mlp_layernorm &= not norms.is_rms_norm(self.pre_mlp_layernorm)

    def _graph_ends_inside(self) -> bool:
        """Whether a CUDA graph holds only one of the two sublayers, so a tensor passes between."""
        scopes = self.config.cuda_graph_modules
        if self.config.cuda_graph_impl != "transformer_engine" or not scopes:
            return False
        mlp = CudaGraphModule.moe_router if self.is_moe_layer else CudaGraphModule.mlp
        return (CudaGraphModule.attn in scopes) != (mlp in scopes)

    def _pack_mlp_cuda_graph_state(
        self, outputs: Any, residual: Tensor, state: Any
    ) -> list[Tensor]:
        state = self.mlp_hyper_connection.streams_of(state).as_stock()
        return super()._pack_mlp_cuda_graph_state(outputs, residual, state)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """Hooks, and checkpoints other than Megatron's, see tensors, as with the stock layer."""
        if self.config.recompute_granularity != "full" and _in_reentrant_checkpoint():
            self._is_checkpointed = True  # Kept, because the recomputation cannot tell.
        if self._is_observed():
            args, keywords = tree_map_only(PendingWrite, self._finish, (args, keywords))
        return super().__call__(*args, **keywords)

    def _is_observed(self) -> bool:
        return self._is_checkpointed or bool(why_not_plain("the layer", self, TileweaveLayer))

    def _calls_mlp_norm(self) -> bool:
        """Even where it could be fused."""
        return False

    def _finish(self, pending: PendingWrite) -> Tensor:
        if pending.streams.residual.requires_grad and _in_reentrant_checkpoint():
            raise ValueError(
                f"layer {self.layer_number} is inside a reentrant checkpoint and the one before it "
                "is not, so no gradient would reach that one; pass fuse_across_layers=False"
            )
        return self.self_attention_hyper_connection.as_tensor(pending)

    def _run_input_layernorm(self, hidden: Tensor | PendingWrite) -> tuple[Tensor, Tensor, Streams]:
        if not _can_fuse(self.self_attention_hyper_connection, self.input_layernorm):
            return super()._run_input_layernorm(hidden)
        self._input_layernorm_checkpoint_active = False
        return self._read_and_norm(
            self.self_attention_hyper_connection, hidden, self.input_layernorm
        )

    def _pre_mlp_layernorm_and_residual(
        self, hidden: PendingWrite
    ) -> tuple[Tensor, Tensor, Streams]:
        if self._calls_mlp_norm() or not _can_fuse(
            self.mlp_hyper_connection, self.pre_mlp_layernorm
        ):
            return super()._pre_mlp_layernorm_and_residual(hidden)
        return self._read_and_norm(self.mlp_hyper_connection, hidden, self.pre_mlp_layernorm)

    def _read_and_norm(
        self, hyper_connection: FusedHyperConnection, hidden: Tensor | PendingWrite, norm: Any
    ) -> tuple[Tensor, Tensor, Streams]:
        block_input, streams = hyper_connection.read(hidden, norm, self._checkpoint())
        return block_input, streams.residual, streams

    def _read_residual_connection(
        self, connection: Any, hidden: Tensor | PendingWrite, *, is_mlp: bool, **keywords: Any
    ) -> tuple[Tensor, Any]:
        """Megatron calls this before a norm that is not fused."""
        hyper_connection = (
            self.mlp_hyper_connection if is_mlp else self.self_attention_hyper_connection
        )
        if not needs_stock_call(hyper_connection):
            return hyper_connection.read(hidden, checkpoint=self._checkpoint())
        hidden = hidden if isinstance(hidden, Tensor) else hidden.finish()
        return super()._read_residual_connection(connection, hidden, is_mlp=is_mlp, **keywords)

    def _apply_self_attn_bda_step(
        self, output: Any, residual: Tensor, state: Any
    ) -> Tensor | PendingWrite:
        self.attn_norm_manager, checkpoint = None, self._checkpoint()
        hyper_connection = self.self_attention_hyper_connection
        pending = hyper_connection.write(output, state, self.hidden_dropout, checkpoint)
        return pending.finish(checkpoint) if self._graph_ends_inside() else pending

    def _apply_mlp_bda_step(
        self, output: Any, residual: Tensor, state: Any
    ) -> Tensor | PendingWrite:
        self.mlp_norm_manager = None
        if self.recompute_pre_mlp_layernorm:
            mlp_output, _ = output
            self.pre_mlp_norm_checkpoint.discard_output_and_register_recompute(mlp_output)
        context = self._mhc_recompute_context
        checkpoint = None if context is None or context.is_block_end else context.checkpoint
        hyper_connection = self.mlp_hyper_connection
        pending = hyper_connection.write(output, state, self.hidden_dropout, checkpoint)
        position = self.position._replace(is_observed=self._is_observed())
        hidden = hyper_connection.layer_output(pending, position, checkpoint)
        if isinstance(hidden, PendingWrite):
            return hidden
        return make_viewless_tensor(hidden, requires_grad=hidden.requires_grad, keep_graph=True)

    def _checkpoint(self) -> Checkpoint | None:
        return self._mhc_recompute_context and self._mhc_recompute_context.checkpoint


def _in_reentrant_checkpoint() -> bool:
    """Unlike `no_grad`, the forward of an autograd function also turns forward-mode AD off."""
    return not (
        torch.is_grad_enabled()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def _can_fuse(hyper_connection: Any, norm: nn.Module) -> bool:
    return not needs_stock_call(hyper_connection) and norms.can_fuse(norm)
