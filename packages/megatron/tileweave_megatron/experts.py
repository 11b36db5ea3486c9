"""One rank's routed experts as two stacked parameters, which `mega_moe` reads in place.

L local experts, H hidden size, I this rank's share of the expert width, T tokens, K routes.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
    set_tensor_model_parallel_attributes,
)
from megatron.core.tensor_parallel.layers import _initialize_affine_weight_cpu
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import divide
from torch import Tensor, nn

from tileweave_megatron.expert_checkpoints import StackedExperts
from tileweave_megatron.fused import FusedMoe
from tileweave_megatron.weights import stacked_parameters


class StackedLinear(nn.Module):
    """Has a linear layer's name, so that a LoRA that looks for one fails and does not skip it."""

    def extra_repr(self) -> str:
        return "stacked by Tileweave; to adapt it, pass dispatch='megatron' to with_tileweave"


class RoutedExperts(StackedExperts):
    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection,
        fused: FusedMoe,
        grouped_names: bool,
        name: str | None = None,
    ) -> None:
        super().__init__(num_local_experts, config, pg_collection, grouped_names)
        self.fused = fused
        hidden = config.hidden_size
        width = divide(config.moe_ffn_hidden_size, self.tp_group.size())
        self.gate_up_weight = self._stack(2 * width, hidden, split_axis=1, stride=2)
        self.down_weight = self._stack(hidden, width, split_axis=2, stride=1)
        self.linear_fc1, self.linear_fc2 = StackedLinear(), StackedLinear()
        if config.perform_initialization:
            self._initialize()

    def _stack(self, rows: int, columns: int, split_axis: int, stride: int) -> nn.Parameter:
        config = self.config
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        shape = (self.num_local_experts, rows, columns)
        weight = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        set_tensor_model_parallel_attributes(weight, True, split_axis, stride)
        # Whether Megatron reduces the gradient with the dense ones or over expert groups.
        weight.allreduce = (  # type: ignore[attr-defined]
            config.expert_model_parallel_size == 1
            and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        )
        return weight

    @torch.no_grad()
    def _initialize(self) -> None:
        """Draws what the stock experts would, in their order, so a seed gives the same model."""
        draw_gate_up = partial(self._draw, self.config.init_method, split_axis=0, stride=2)
        draw_down = partial(
            self._draw, self.config.output_layer_init_method, split_axis=1, stride=1
        )
        if self.grouped_names:
            for gate_up in self.gate_up_weight:
                draw_gate_up(gate_up)
            for down in self.down_weight:
                draw_down(down)
        else:
            for gate_up, down in zip(self.gate_up_weight, self.down_weight, strict=True):
                draw_gate_up(gate_up)
                draw_down(down)

    def _draw(self, init_method: Any, matrix: Tensor, split_axis: int, stride: int) -> None:
        # Transformer Engine's grouped layers draw only their own shard, even on the CPU.
        if self.grouped_names or not self.config.use_cpu_initialization:
            tracker, name = get_cuda_rng_tracker(), get_expert_parallel_rng_tracker_name()
            is_unseeded = self.grouped_names and not tracker.is_initialized()
            with nullcontext() if is_unseeded else tracker.fork(name):
                init_method(matrix)
            return
        whole = list(matrix.shape)
        whole[split_axis] *= self.tp_group.size()
        _initialize_affine_weight_cpu(
            matrix,
            *whole,
            matrix.shape[split_axis],
            split_axis,
            init_method,
            stride=stride,
            rank=self.tp_group.rank(),
            world_size=self.tp_group.size(),
            skip_set_tensor_parallel_attributes=True,
        )

    def why_stock(self) -> str | None:
        for name, part in self.named_children():
            if type(part) is not StackedLinear:
                return f"mlp.experts.{name} is a {type(part).__name__}"
        return None

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x is [T, H]; ids and weights are [T, K]."""
        if getattr(self.down_weight, "expert_tp", False):  # Megatron's tag, for Muon and its kin.
            raise ValueError(
                "Megatron's Muon and other matrix optimizers would pass over Tileweave's stacked "
                "expert weights; pass stack_experts=False to with_tileweave"
            )
        return self.fused(
            x, ids, weights, stacked_parameters(self.gate_up_weight, self.down_weight)
        )
