"""A layer's FFN: dense, or routed through DeepSpeed's MoE layer or through AutoEP.

Each block returns its output, its balancing loss and the number of routes to each expert.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn

from tileweave_recipes.config import Config, ModelConfig
from tileweave_recipes.trainers.deepspeed import uses_autoep
from tileweave_recipes.trainers.deepspeed.layers import SwiGlu
from tileweave_recipes.trainers.deepspeed.router import BIAS, SigmoidGate

Draw = Callable[..., Tensor]
"""`draw(name, *shape)`: the initial value of one of this block's weights."""

Routed = tuple[Tensor, Tensor, Tensor]
"""The output for x [B, S, H], and each token's router logits and chosen experts."""


def build_feed_forward(config: Config, index: int) -> "DenseBlock | NativeBlock | AutoEPBlock":
    if index < config.model.num_dense_layers:
        return DenseBlock(config)
    return AutoEPBlock(config) if uses_autoep(config) else NativeBlock(config)


def autoep_settings(model: ModelConfig) -> dict[str, Any]:
    """How AutoEP finds an `AutoEPBlock`, and routes as DeepSpeed's own gate does."""
    settings: dict[str, Any] = {
        "moe_layer_pattern": r"layers\.\d+\.ffn\.routed",
        "top_k": model.top_k,
        "route_norm": model.top_k > 1,
        "expert_activation": "swiglu" if model.swiglu_limit is None else "swiglu_clamped",
    }
    if router := model.sigmoid_router:
        settings.update(score_func="sigmoid", route_scale=router.scale)
        if model.scores_per_group:
            settings["num_expert_groups"] = router.num_groups
            settings["num_limited_groups"] = router.groups_per_token
    return settings


def _swiglu(config: Config, width: int) -> SwiGlu:
    return SwiGlu(config.model.hidden_size, width, config.model.swiglu_limit, config.layout.tp)


class DenseBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.num_experts = config.model.num_experts
        self.dense = _swiglu(config, config.model.dense_size)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        nothing = x.new_zeros((), dtype=torch.float32)
        return self.dense(x), nothing, nothing.expand(self.num_experts)


class _RoutedBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.model.shared_expert_size
        self.shared = _swiglu(config, width) if width else None
        self.is_sigmoid = config.model.sigmoid_router is not None

    def route(self, x: Tensor) -> Routed:
        raise NotImplementedError

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss is taken over each sequence. DeepSpeed's own, over a rank's whole batch, would
        change with the layout."""
        output, logits, ids = self.route(x)
        logits, top_k = logits.float().view(*x.shape[:2], -1), ids.shape[-1]
        counts = wanted = _count(ids, logits)
        if self.is_sigmoid:  # Its loss is on the choice that no bias or group has changed.
            logits = nn.functional.logsigmoid(logits)
            wanted = _count(logits.topk(top_k).indices, logits)
        products = logits.softmax(-1).mean(1) * wanted
        balancing_loss = products.mean() * counts.shape[1] ** 2 / (x.shape[1] * top_k)
        if self.shared is not None:
            output = output + self.shared(x)
        return output, balancing_loss, counts.sum(0)


class NativeBlock(_RoutedBlock):
    """Drops no token and adds no noise."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model, layout = config.model, config.layout
        self.routed = MoE(
            model.hidden_size,
            _swiglu(config, model.expert_size),
            model.num_experts,
            ep_size=layout.ep,
            k=model.top_k,
            min_capacity=0,
            drop_tokens=False,
            use_rts=False,
            enable_expert_tensor_parallelism=layout.tp > 1,
            top2_2nd_expert_sampling=False,
        )
        if model.sigmoid_router:
            self.routed.deepspeed_moe.gate = SigmoidGate(model)
        if layout.tp > 1:
            self.routed.deepspeed_moe.gate.register_forward_hook(partial(_pad_capacity, layout.tp))

    def load_routed(self, draw: Draw, data_rank: int, tp_rank: int) -> None:
        layer = self.routed.deepspeed_moe
        layer.gate.wg.weight.data.copy_(draw("router", *layer.gate.wg.weight.shape))
        first = data_rank % layer.ep_size * layer.num_local_experts
        for number, expert in enumerate(layer.experts.deepspeed_experts, first):
            for name, linear in expert.named_children():
                linear.load_shard(draw(f"{number}.{name}", *linear.whole_shape), tp_rank)

    def route(self, x: Tensor) -> Routed:
        gate = self.routed.deepspeed_moe.gate
        with _outputs_of(gate) as choices:
            output, _, _ = self.routed(x)
        # Its graph would keep all that a recomputed layer has made, until the next step.
        self.routed.deepspeed_moe.l_aux = None
        return output, gate.wg(x), choices[0][3].t()  # The gate does not return its logits.


class AutoEPBlock(_RoutedBlock):
    """`routed` only holds weights, as Hugging Face lays them out. AutoEP replaces it."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        model = config.model
        count, hidden, width = model.num_experts, model.hidden_size, model.expert_size
        experts = nn.Module()
        experts.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        experts.down_proj = nn.Parameter(torch.empty(count, hidden, width))
        experts.swiglu_limit = model.swiglu_limit  # type: ignore[assignment]
        self.routed: Any = nn.ModuleDict(
            {"gate": nn.Linear(hidden, count, bias=False), "experts": experts}
        )
        if model.sigmoid_router:
            self.routed["gate"].register_buffer(BIAS, torch.zeros(count))

    def load_routed(self, draw: Draw, data_rank: int, tp_rank: int) -> None:
        self.routed.gate.weight.data.copy_(draw("router", *self.routed.gate.weight.shape))
        for name, stacked in self.routed.experts.named_parameters():
            for number, weight in enumerate(stacked.data):
                weight.copy_(draw(f"{number}.{name}", *weight.shape))

    def route(self, x: Tensor) -> Routed:
        router = self.routed.router
        with _outputs_of(router.gate) as logits, _outputs_of(router) as choices:
            output = self.routed(x)
        return output, logits[0], choices[0][1]


def _count(ids: Tensor, logits: Tensor) -> Tensor:
    """[B, E]: each sequence's routes to each expert."""
    ids = ids.long().reshape(len(logits), -1)
    return torch.zeros_like(logits[:, 0]).scatter_add_(1, ids, torch.ones_like(ids).float())


@contextmanager
def _outputs_of(module: nn.Module) -> Iterator[list[Any]]:
    seen: list[Any] = []
    with module.register_forward_hook(lambda _module, _inputs, outputs: seen.append(outputs)):
        yield seen


def _pad_capacity(tp: int, gate: nn.Module, inputs: Any, outputs: Any) -> tuple[Any, ...]:
    """The stock layer splits its capacity over tp, but with sharded experts does not round it."""
    l_aux, capacity, *routes = outputs
    return l_aux, capacity + -capacity % tp, *routes
