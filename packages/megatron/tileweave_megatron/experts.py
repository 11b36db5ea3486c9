"""One rank's routed experts: two stacked parameters that `mega_moe` reads in place.

L local experts, H hidden size, I this rank's share of the expert width, T tokens, K routes.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    get_cuda_rng_tracker,
    get_expert_parallel_rng_tracker_name,
    reduce_scatter_to_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.tensor_parallel.layers import _initialize_affine_weight_cpu
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import divide
from torch import Tensor, nn

import tileweave
from tileweave_megatron.expert_checkpoints import StackedExperts
from tileweave_megatron.job import check_no_matrix_optimizer
from tileweave_megatron.options import Options


class RoutedExperts(StackedExperts):
    def __init__(
        self,
        num_local_experts: int,
        config: TransformerConfig,
        *,
        pg_collection: ProcessGroupCollection,
        options: Options,
        grouped_names: bool,
        name: str | None = None,
    ) -> None:
        super().__init__(num_local_experts, config, pg_collection, grouped_names)
        self.options, self.name = options, name
        self.layer_number: int | None = None
        hidden = config.hidden_size
        width = divide(config.moe_ffn_hidden_size, self.tp_group.size())
        self.gate_up_weight = self._stack(2 * width, hidden, split_axis=1, stride=2)
        self.down_weight = self._stack(hidden, width, split_axis=2, stride=1)
        if config.perform_initialization:
            self._initialize()
        # Sequence parallelism gives every rank of a tensor-parallel group as many tokens.
        self._even_tokens = set(dist.get_process_group_ranks(self.tp_group)) <= set(
            dist.get_process_group_ranks(pg_collection.tp)
        )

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

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x is [T, H]; ids and weights are [T, K]."""
        check_no_matrix_optimizer(self.down_weight)
        if self.tp_group.size() == 1:
            return self._run(x, ids, weights)
        # Each rank of the group holds a slice of I, so it needs all of the group's tokens.
        num_tokens = len(x)
        if padding := self._most_tokens(x) - num_tokens:
            x, weights = (F.pad(rows, (0, 0, 0, padding)) for rows in (x, weights))
            ids = F.pad(ids, (0, 0, 0, padding), value=-1)
        gathered = (
            gather_from_sequence_parallel_region(rows, group=self.tp_group)
            for rows in (x, ids, weights)
        )
        y = reduce_scatter_to_sequence_parallel_region(self._run(*gathered), group=self.tp_group)
        return y[:num_tokens] if padding else y

    def _most_tokens(self, x: Tensor) -> int:
        if self._even_tokens:
            return len(x)
        most = torch.tensor(len(x), device=x.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.tp_group)
        return int(most)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stacks: Any = (self.gate_up_weight, self.down_weight)
        main_grads = None
        if torch.is_grad_enabled() and all(map(_takes_main_grad, stacks)):
            main_grads = tuple(stack.main_grad for stack in stacks)
            stacks = [_AddedToMainGrad.apply(stack) for stack in stacks]
        return tileweave.mega_moe(
            x,
            ids,
            weights,
            *stacks,
            swiglu_limit=self.config.activation_func_clamp_value,
            ep_group=self.ep_group if self.ep_group.size() > 1 else None,
            main_grads=main_grads,
            # Prediction layers count from one again, and differ by name.
            layer=f"{self.name or 'the experts'} of layer {self.layer_number}",
            **self.options.for_moe(),
        )


def _takes_main_grad(weight: Any) -> bool:
    """Whether Megatron's data-parallel wrapper gave `weight` an FP32 buffer to accumulate into."""
    main_grad = getattr(weight, "main_grad", None)
    return (
        weight.requires_grad
        and hasattr(weight, "grad_added_to_main_grad")
        and main_grad is not None
        and main_grad.dtype == torch.float32
    )


class _AddedToMainGrad(torch.autograd.Function):
    """Tells Megatron's gradient hook that the backward has already added into `main_grad`.

    The hook starts the overlapped reduction and insists on a gradient, so it gets an
    uninitialised one, which it drops unread.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor:
        ctx.weight.grad_added_to_main_grad = True
        is_read = getattr(ctx.weight, "zero_out_wgrad", False)
        return torch.zeros_like(ctx.weight) if is_read else torch.empty_like(ctx.weight)
