"""Megatron's MoE layer with its own router and shared experts, and `mega_moe` between them."""

import copy
from functools import partial
from typing import Any

import torch
from megatron.core.activation_policy.recompute.checkpointing import precision_aware_checkpoint
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor

from tileweave_adapters.modules import comes_from, why_not_plain
from tileweave_adapters.report import warn_once
from tileweave_megatron.experts import RoutedExperts
from tileweave_megatron.fused import FusedMoe
from tileweave_megatron.stock_experts import with_probs
from tileweave_megatron.weights import stacked

_USE_MEGATRONS = "pass dispatch='megatron' to with_tileweave"


class TileweaveMoELayer(MoELayer):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: MoESubmodules,
        *,
        fused: FusedMoe,
        **keywords: Any,
    ) -> None:
        super().__init__(_without_dispatcher(config), submodules, **keywords)
        self.token_dispatcher, self.fused = None, fused
        fused.config = self.experts.config  # SequentialMLP has a copy of its own.
        self.skips_padding = _dispatcher_skips_padding(config)
        self._name, self._experts_class = keywords.get("name") or "the mlp", type(self.experts)

    def forward(
        self,
        hidden_states: Tensor,
        intermediate_tensors: None = None,
        padding_mask: Tensor | None = None,
        **routing: Any,
    ) -> tuple[Tensor, None]:
        if intermediate_tensors is not None:
            raise ValueError("Tileweave's MoE layer runs whole; pass no intermediate_tensors")
        if self.training and self.attn_tp_group.size() > 1 and not self.config.sequence_parallel:
            raise ValueError("training MoE with tensor parallelism needs sequence_parallel=True")
        run = partial(self._run, padding_mask, routing)
        if self.moe_layer_recompute and self.training:
            return precision_aware_checkpoint(run, self.config, self.tp_group, hidden_states), None
        return run(hidden_states), None

    def _run(self, padding_mask: Tensor | None, routing: dict, hidden_states: Tensor) -> Tensor:
        shared = self.shared_experts_compute(hidden_states)
        ids, weights = self._routes(*self.route(hidden_states, padding_mask, **routing))
        if padding_mask is not None and self.skips_padding:
            ids = ids.masked_fill(padding_mask.bool().T.reshape(-1, 1), -1)
        x, weights = with_probs(hidden_states.flatten(0, -2), weights, self.config)
        routed = self._run_experts(x, ids, weights).view_as(hidden_states)
        return routed if shared is None else routed + shared

    def _run_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts, name = self.experts, "mlp.experts"
        if any(
            comes_from(kind, "megatron.core.distributed.fsdp") for kind in type(experts).__mro__
        ):
            raise ValueError(
                f"Megatron's FSDP shards the experts by their stock call; {_USE_MEGATRONS}"
            )
        # Prediction layers count from one again, and differ by name.
        self.fused.label = f"{self._name} of layer {self.layer_number}"
        is_stacked = self._experts_class is RoutedExperts
        reason = why_not_plain(name, experts, self._experts_class)
        if reason and is_stacked:
            warn_once(reason, "it gets (tokens, expert ids, routing weights), not Megatron's rows")
        elif reason := reason or experts.why_stock():
            raise ValueError(f"{reason}, which Tileweave's dispatch would ignore; {_USE_MEGATRONS}")
        if is_stacked:
            return experts(x, ids, weights)
        experts.gather_weights()
        with stacked(*experts.matrices()) as stacks:
            return self.fused(x, ids, weights, stacks)

    def _routes(self, probs: Tensor, routing_map: Tensor) -> tuple[Tensor, Tensor]:
        """From the router's [T, E] form to [T, K] ids and weights. A dropped route gets id -1."""
        if self.config.moe_pad_expert_input_to_capacity:
            routing_map = routing_map & (probs != 0)  # The map also marks each expert's padding.
        taken, ids = routing_map.view(torch.uint8).topk(self.config.moe_router_topk, sorted=False)
        return ids.where(taken.view(torch.bool), -1), probs.gather(1, ids)


def _without_dispatcher(config: TransformerConfig) -> TransformerConfig:
    """A config under which MoELayer's parts expect nothing of a dispatcher, since none will run."""
    if config.moe_token_dispatcher_type != "flex" and not config.moe_shared_expert_overlap:
        return config
    config = copy.copy(config)
    config.moe_token_dispatcher_type = "alltoall"
    config.moe_shared_expert_overlap = False
    return config


def _dispatcher_skips_padding(config: TransformerConfig) -> bool:
    """Most dispatchers send padding tokens to the experts. These give them zeros."""
    backend = config.moe_token_dispatcher_type == "flex" and config.moe_flex_dispatcher_backend
    is_dropless = config.moe_expert_capacity_factor is None
    return backend == "ncclep" or (backend == "hybridep" and is_dropless)
