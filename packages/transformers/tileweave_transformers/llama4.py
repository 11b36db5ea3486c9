"""Llama 4's MoE block, which lacks the experts interface and weights its experts' input.

The stock block runs every expert on every token. The classes keep transformers' names.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama4 import modeling_llama4 as stock

from tileweave_adapters.modules import forward_of, swap_class, why_hooked
from tileweave_adapters.report import Report, warn_once
from tileweave_transformers import experts


class Llama4TextExperts(stock.Llama4TextExperts):
    def forward(self, hidden_states: Tensor, ids: Tensor | None = None, **lora: Any) -> Tensor:
        """With `ids`, [R, 1], each row goes to its one expert."""
        if ids is None:
            if not lora:
                return super().forward(hidden_states)
            ids = torch.arange(self.num_experts, device=hidden_states.device)[:, None]
            ids = ids.repeat_interleave(len(hidden_states) // self.num_experts, 0)
        weights = torch.ones_like(ids, dtype=torch.float32)
        return experts.run(self, hidden_states, ids, weights, **lora)


class Llama4TextMoe(stock.Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if reason := why_stock(self.experts):
            warn_once(reason, "its block runs transformers' own forward")
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        rows = self.experts((x[:, None] * weights[..., None]).flatten(0, 1), ids.reshape(-1, 1))
        out = self.shared_expert(x)
        return out.add_(rows.unflatten(0, ids.shape).sum(1)), logits


def why_stock(module: Any) -> str | None:
    """A hook, or any wrapper but PEFT's, expects the stock call."""
    if reason := why_hooked("experts", module):
        return reason
    if type(module).__name__ == "ParamWrapper":
        return why_stock(module.base_layer)
    if not isinstance(module, Llama4TextExperts):
        return f"experts is a {type(module).__name__} that MegaMoe does not run"
    if forward_of(module) is not Llama4TextExperts.forward:
        return "experts has a replaced forward"
    return experts.why_stock(module)


def is_experts(module: nn.Module) -> bool:
    return isinstance(module, stock.Llama4TextExperts)


def convert(model: nn.Module, report: Report) -> None:
    for module in filter(is_experts, model.modules()):
        swap_class("experts", module, stock.Llama4TextExperts, Llama4TextExperts)
    for name, module in model.named_modules():
        if isinstance(module, stock.Llama4TextMoe):
            reason = swap_class("the MoE block", module, stock.Llama4TextMoe, Llama4TextMoe)
            if reason := reason or why_stock(module.experts):
                report.leave(name, reason)
            else:
                report.swapped["experts"] += 1
