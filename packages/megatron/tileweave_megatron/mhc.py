"""Runs a HyperConnectionModule's parameters through `mega_mhc`.

Megatron writes a sublayer's output into the streams, and the next sublayer reads them back. Here
the write is put off: the sublayer hands on a `PendingWrite`, and one call does both. Wherever
Megatron needs a tensor (pipeline messages, recompute checkpoints, the ends of a CUDA graph) the
write is done alone.

Activations are [s, b, ...]; n streams of H values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from megatron.core.tensor_observation import is_observing_tensor
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.residual_recompute import (
    ResidualStreamRecomputeContext,
    build_recompute_block_end_plan,
)
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

import tileweave
from tileweave_adapters.modules import why_not_plain
from tileweave_adapters.report import warn_once
from tileweave_megatron import norms, packing, shifted
from tileweave_megatron.options import Options

Checkpoint = Callable[..., Any]  # checkpoint(function, *arguments), of selective recompute
StockState = tuple[Tensor, Tensor, Tensor]  # residual, h_res and h_post, from Megatron's own read


class Streams(NamedTuple):
    """What a hyper-connection leaves for the next one."""

    residual: Tensor  # [s, b, n, H]
    pre_mix: Tensor | None  # [s, b, n]; only the shifted form reads it
    post_mix: Tensor | None  # [s, b, n]; None once the sublayer's output is in `residual`
    residual_mix: Tensor | None  # [s, b, n, n]; likewise

    def as_stock(self) -> tuple[Any, ...]:
        """As a `StockState`."""
        return self.residual.flatten(-2), self.residual_mix, self.post_mix


@dataclass(frozen=True)
class PendingWrite:
    """What passes between fused layers in place of the streams. Megatron would unpack a tuple."""

    output: Tensor | None  # [s, b, H]; None if it is in the streams already
    streams: Streams
    backend: str

    def finish(self, checkpoint: Checkpoint | None = None) -> Tensor:
        """The [s, b, n*H] tensor that Megatron's own layer returns."""
        residual, _, post_mix, residual_mix = self.streams
        if self.output is None:
            return residual.flatten(-2)
        write = partial(_post_mix, backend=self.backend)
        run = partial(checkpoint, write) if checkpoint else write
        return run(residual_mix, residual, post_mix, self.output).flatten(-2)


def _post_mix(
    residual_mix: Any,
    residual: Tensor,
    post_mix: Any,
    output: Tensor,
    bias: Tensor | None = None,
    *,
    backend: str,
) -> Tensor:
    """With the arguments of Megatron's own kernel for the write."""
    output = output if bias is None else output + bias
    return tileweave.mhc_post_mix(output, residual, post_mix, residual_mix, backend=backend)


def checkpoint_of(manager: Any) -> Checkpoint | None:
    return manager and ResidualStreamRecomputeContext(manager, is_block_end=False).checkpoint


class FusedHyperConnection(HyperConnectionModule):
    options: Options
    fused_norm: nn.Module | None = None
    """A norm that `forward` applies too. It stays its own layer's child."""

    @classmethod
    def adopt(cls, module: HyperConnectionModule, options: Options) -> Self:
        """Takes over a module that Megatron built, so that its initial weights stay Megatron's."""
        module.__class__ = cls
        module.options = options
        module._h_post_bda_op = partial(_post_mix, backend=options.backend)
        if options.shifted:
            shifted.mark(module)
        return module

    def forward(
        self,
        hidden: Tensor | PendingWrite,
        mhc_recompute_manager: Any = None,
        return_residual: bool = False,
        *,
        checkpoint_fn: Checkpoint | None = None,
    ) -> tuple[Any, ...]:
        """Megatron's call and results, for hooks, CUDA graphs and the layers of a HybridModel."""
        checkpoint = checkpoint_fn or checkpoint_of(mhc_recompute_manager)
        block_input, streams = self.read(hidden, self.fused_norm, checkpoint)
        if self.options.shifted:  # Its caller hands the last result to the write, unread.
            return block_input, None, None, streams
        residual, *mixes = streams.as_stock()
        return (block_input, *mixes, residual) if return_residual else (block_input, *mixes)

    def read(
        self,
        hidden: Tensor | PendingWrite,
        norm: Any = None,
        checkpoint: Checkpoint | None = None,
    ) -> tuple[Tensor, Streams]:
        """The sublayer's input, normalised if there is a `norm`, and the new streams."""
        norm_weight, norm_eps = (None, 1e-6) if norm is None else (norms.weight_of(norm), norm.eps)
        if isinstance(hidden, Tensor):
            output, previous = None, self._unpack(hidden)
        else:
            output, previous = hidden.output, hidden.streams
        run = partial(self._run, norm_eps)
        if not self.options.shifted:
            previous = previous._replace(pre_mix=None)
        arguments = (output, *previous, norm_weight)
        results = checkpoint(run, *arguments) if checkpoint else run(*arguments)
        if output is None:
            results = (*results, previous.residual)
        block_input, pre_mix, post_mix, residual_mix, residual = results
        return block_input, Streams(residual, pre_mix, post_mix, residual_mix)

    def _unpack(self, hidden: Tensor) -> Streams:
        pre_mix = None
        if self.options.shifted:
            hidden, pre_mix = shifted.unpack(hidden, self.n, self.hidden_size)
        return Streams(hidden.unflatten(-1, (self.n, self.hidden_size)), pre_mix, None, None)

    def _run(
        self,
        norm_eps: float,
        output: Tensor | None,
        residual: Tensor,
        pre_mix: Tensor | None,
        post_mix: Tensor | None,
        residual_mix: Tensor | None,
        norm_weight: Tensor | None,
    ) -> tuple[Tensor, ...]:
        projection = self.shifted_mapping_proj if self.options.shifted else self.mapping_proj
        alphas = (self.alpha_pre, self.alpha_post, self.alpha_res)
        ensure_params_ready((projection.weight, *alphas, self.bias))
        residual, *mixes, block_input = tileweave.mega_mhc(
            output,
            residual,
            pre_mix,
            post_mix,
            residual_mix,
            projection.weight,
            torch.cat(alphas),
            self.bias,
            norm_weight,
            hc_eps=self.sinkhorn_eps,
            num_iters=self.sinkhorn_iterations,
            norm_eps=norm_eps,
            projection_eps=self.norm_eps,
            eps_inside_sqrt=self.config.mhc_norm_eps_inside_sqrt,
            round_mixes=not self.config.mhc_keep_mappings_in_fp32,
            backend=self.options.backend,
        )
        # A checkpoint frees what its function returns, and without a write that is the input.
        return (block_input, *mixes) if output is None else (block_input, *mixes, residual)

    def streams_of(self, state: Streams | StockState) -> Streams:
        if isinstance(state, Streams):
            return state
        residual, residual_mix, post_mix = state
        return self._unpack(residual)._replace(post_mix=post_mix, residual_mix=residual_mix)

    def write(
        self,
        output_with_bias: tuple[Tensor, Tensor | None],
        streams: Streams | StockState,
        dropout: float,
        checkpoint: Checkpoint | None = None,
    ) -> PendingWrite:
        streams = self.streams_of(streams)
        output, bias = output_with_bias
        if not (dropout and self.training):
            output = output if bias is None else output + bias
            return PendingWrite(output, streams, self.options.backend)
        # Megatron draws a mask for each stream, which a mask on the output cannot express.
        written = HyperConnectionModule.fused_h_res_h_post_bda(
            self,
            streams.residual_mix,
            streams.residual.flatten(-2),
            streams.post_mix,
            output_with_bias,
            dropout,
            training=True,
            fused=self.config.bias_dropout_fusion,
            checkpoint_fn=checkpoint,
        )
        streams = Streams(written.view_as(streams.residual), streams.pre_mix, None, None)
        return PendingWrite(None, streams, self.options.backend)

    def layer_output(
        self, pending: PendingWrite, position: "LayerPosition", checkpoint: Checkpoint | None
    ) -> Tensor | PendingWrite:
        """What a layer returns: `pending` itself, unless something needs a tensor."""
        needs_tensor = position.needs_tensor(self.config, self.training)
        if self.options.fuse_across_layers and not needs_tensor:
            return pending
        return self.as_tensor(pending, self.layer_number == self.config.num_layers, checkpoint)

    def as_tensor(
        self, pending: PendingWrite, is_last: bool = False, checkpoint: Checkpoint | None = None
    ) -> Tensor:
        hidden, pre_mix = pending.finish(checkpoint), pending.streams.pre_mix
        if not self.options.shifted or pre_mix is None:
            return hidden
        return shifted.close(hidden, pre_mix) if is_last else packing.pack(hidden, mix=pre_mix)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        shifted.check_form(state_dict, prefix, self.options.shifted)
        super()._load_from_state_dict(state_dict, prefix, *args)


def needs_stock_call(
    connection: Any, kind: type[FusedHyperConnection] = FusedHyperConnection
) -> bool:
    """Whether a hook or a wrapper on it must get Megatron's call and results."""
    if (reason := why_not_plain("a hyper-connection", connection, kind)) is None:
        return False
    if connection.options.shifted:
        warn_once(f"{reason} in the shifted form", "it does not get Megatron's call")
        return False
    warn_once(reason, "the write before it and the norm after it are separate calls")
    return True


class LayerPosition(NamedTuple):
    """Where a layer stands in its pipeline stage."""

    index_in_stage: int
    num_layers: int
    is_observed: bool = False  # A hook or a wrapper will see what the layer returns.

    def needs_tensor(self, config: TransformerConfig, training: bool) -> bool:
        """Whether the stage or a recomputed span ends here, or something else reads the streams."""
        index = self.index_in_stage
        if index + 1 >= self.num_layers or config.cuda_graph_impl in _LAYER_GRAPHS:
            return True
        if self.is_observed or config.cpu_offloading or any(map(is_observing_tensor, _OBSERVED)):
            return True
        if not training or config.recompute_granularity is None:
            return False
        if config.recompute_granularity == "selective":
            ends = build_recompute_block_end_plan(self.num_layers, config.mhc_recompute_layer_num)
            return "mhc" in config.recompute_modules and ends[index]
        if config.recompute_method == "block":
            return index < config.recompute_num_layers
        return (index + 1) % config.recompute_num_layers == 0


_OBSERVED = ("residual_accumulator", "residual_contribution")
_LAYER_GRAPHS = ("local", "transformer_engine")
