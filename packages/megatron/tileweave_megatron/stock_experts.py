"""Megatron's own expert modules, whose weights `grouped_experts` reads in place of their forward.

Their parameters, initial values and checkpoints are stock's, so every optimizer and wrapper of
Megatron's treats them as it does stock's.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.fp8_utils import get_fp8_disabled_context
from megatron.core.pipeline_parallel.fine_grained_activation_offload import (
    FineGrainedActivationOffloadingInterface,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP, TEGroupedMLP
from torch import Tensor, nn

import tileweave
from tileweave_adapters.modules import comes_from, why_not_plain
from tileweave_adapters.report import warn_once
from tileweave_megatron.activation import activation_of
from tileweave_megatron.options import Options
from tileweave_megatron.precision import Precision
from tileweave_megatron.weights import run_gradient_hooks, stacked

_WRAPPERS = "megatron.core.distributed."
_OFFLOADS = ("offload_expert_fc1", "offload_moe_act", "offload_fused_group_mlp")


class StockExperts(nn.Module):
    """Comes before the stock class among a module's bases."""

    config: TransformerConfig
    num_local_experts: int

    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        options: Options,
        precision: Precision,
        **keywords: Any,
    ) -> None:
        with get_fp8_disabled_context(config, is_init=True):  # The weights stay unquantised.
            super().__init__(num_local_experts, config, **keywords)
        self.options, self.precision = options, precision
        self._kinds = {name: type(module) for name, module in self._parts()}
        self._ran_stock = self._adds_to_main_grads = False
        delays = config.delay_wgrad_compute or config.overlap_dispatch_backward_with_experts_wgrad
        self._delayed = tileweave.DelayedGrads() if delays else None

    def matrices(self) -> list[list[Tensor]]:
        """A list for each of `ExpertWeights.weights`. FSDP swaps the parameters at any time."""
        kinds = ("weight", "bias") if self.config.add_bias_linear else ("weight",)
        linears = ("linear_fc1", "linear_fc2")
        return [self._of_each_expert(linear, kind) for kind in kinds for linear in linears]

    def _of_each_expert(self, linear: str, kind: str) -> list[Tensor]:
        raise NotImplementedError

    def _parts(self) -> Iterator[tuple[str, nn.Module]]:
        return ((name, module) for name, module in self.named_modules() if name)

    def why_stock(self) -> str | None:
        """Why the weights may not be all that the parts compute with."""
        for name, module in self._parts():
            # FSDP gathers weights for the backward by their module's output, except in this class.
            gathers = isinstance(self, TEGroupedMLP) or not module._forward_hooks
            kind, harmless = self._kinds.get(name, type), (_WRAPPERS,) * gathers
            if reason := why_not_plain("a part of the experts", module, kind, harmless):
                return reason
        return None

    def gather_weights(self) -> None:
        """Megatron's wrappers do so in hooks on the parts, which are not going to be called."""
        for _, module in self._parts():
            for hook in module._forward_pre_hooks.values():
                if comes_from(hook, _WRAPPERS):
                    hook(module, None)

    def forward(
        self, rows: Tensor, tokens_per_expert: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, None]:
        if reason := self.why_stock():
            warn_once(reason, "Megatron's own experts run")
            self._ran_stock = True
            return super().forward(rows, tokens_per_expert, row_weights)
        self.gather_weights()
        config, offloads = self.config, any(getattr(self, name, False) for name in _OFFLOADS)
        offloading = FineGrainedActivationOffloadingInterface(offloads, rows, "fused_group_mlp")
        with offloading as rows, stacked(*self.matrices(), any_order=True) as stacks:
            if torch.is_grad_enabled():
                self._adds_to_main_grads = stacks.main_grads is not None
            x, weights = with_probs(rows, row_weights[:, None], config)
            y = tileweave.grouped_experts(
                x,
                tokens_per_expert,
                weights[:, 0],
                **stacks.keywords(),
                activation=activation_of(config),
                fp8=self.precision.fp8,
                backend=self.options.backend,
                reverse=stacks.reverse,
                delayed=self._delayed,
            )
        return offloading.group_offload(y, [rows], config.delay_offload_until_cuda_graph), None

    def backward_dw(self) -> None:
        if not self._delayed:
            if self._ran_stock:
                super().backward_dw()  # type: ignore[misc]
            return
        self._delayed.backward_dw()
        if self._adds_to_main_grads:
            run_gradient_hooks(self.matrices())
        # The wrappers leave their hooks with a Transformer Engine layer that delays its gradients.
        for _, module in self._parts():
            if hasattr(module, "_trigger_wgrad_accumulation_and_reduce_hooks"):
                module._trigger_wgrad_accumulation_and_reduce_hooks()  # type: ignore[operator]


class TileweaveSequentialMLP(StockExperts, SequentialMLP):
    local_experts: nn.ModuleList

    def _of_each_expert(self, linear: str, kind: str) -> list[Tensor]:
        return [getattr(getattr(expert, linear), kind) for expert in self.local_experts]


class TileweaveGroupedMLP(StockExperts, TEGroupedMLP):
    def _of_each_expert(self, linear: str, kind: str) -> list[Tensor]:
        layer = getattr(self, linear)
        return [getattr(layer, f"{kind}{expert}") for expert in range(self.num_local_experts)]


SUBCLASSES = {SequentialMLP: TileweaveSequentialMLP, TEGroupedMLP: TileweaveGroupedMLP}


def with_probs(x: Tensor, weights: Tensor, config: TransformerConfig) -> tuple[Tensor, Tensor]:
    """[T, H] tokens and their [T, K] routing weights, as the kernels take them."""
    if config.moe_apply_probs_on_input:
        x, weights = (weights * x).to(x.dtype), torch.ones_like(weights)
    return x, weights.float() if weights.dtype == torch.float64 else weights
