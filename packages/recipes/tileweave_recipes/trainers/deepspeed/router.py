"""DeepSeek-V3's router for DeepSpeed's MoE layer, whose own gate knows only softmax."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.sharded_moe import TopKGate, topkgating
from torch import Tensor, nn

from tileweave_recipes.config import ModelConfig

BIAS = "e_score_correction_bias"  # The name that AutoEP and transformers look for.


class SigmoidGate(TopKGate):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model.hidden_size, model.num_experts, model.top_k)
        assert model.sigmoid_router is not None
        self.router, self.scores_per_group = model.sigmoid_router, model.scores_per_group
        self.register_buffer(BIAS, torch.zeros(model.num_experts))

    def forward(self, x: Tensor, *_: Any) -> tuple[Any, ...]:
        """The sparse routes of `TopKGate`."""
        scores = nn.functional.linear(x.float(), self.wg.weight.float()).sigmoid()
        biased = scores.detach() + self.get_buffer(BIAS)
        if self.scores_per_group:
            groups = biased.unflatten(1, (self.router.num_groups, -1))
            ranking = groups.topk(self.scores_per_group).values.sum(-1).argsort(descending=True)
            left_out = ranking[:, self.router.groups_per_token :, None]
            groups.scatter_(1, left_out.expand(-1, -1, groups.shape[-1]), -torch.inf)
        # DeepSpeed gives each route its slot, from logits that leave it no other choice.
        chosen = torch.full_like(biased, -torch.inf).scatter_(1, biased.topk(self.k).indices, 0)
        *sizes, ids, slots, _weights, counts = topkgating(
            chosen, self.k, 1.0, 0, drop_tokens=False, ep_group=self.ep_group, sparse_routes=True
        )
        weights = scores.t().gather(0, ids.long())
        if self.k > 1:
            weights = weights / (weights.sum(0) + 1e-20)
        return *sizes, ids, slots, weights * self.router.scale, counts


def move_biases(decoder: nn.Module, load: Tensor, rate: float) -> None:
    """Down for experts that got more than their share of all ranks' routes, up for the others."""
    total = load.long()
    dist.all_reduce(total)
    directions = (total.sum(1, keepdim=True) - total * total.shape[1]).sign()
    for layer, direction in zip(
        decoder.get_submodule("layers").children(), directions, strict=True
    ):
        for name, bias in layer.named_buffers():
            if name.endswith(BIAS):
                bias += rate * direction
