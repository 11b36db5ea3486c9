"""DeepSpeed's MoE layer, with MegaMoe in place of its dispatch, experts and combine."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

from deepspeed.moe import layer as stock
from deepspeed.moe.sharded_moe import MOE_TIMER, MOELayer
from torch import Tensor, nn

import tileweave
from tileweave_adapters import stacking
from tileweave_adapters.modules import constants_of, has_constants, swap_class, why_not_plain
from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import Report, warn_once
from tileweave_deepspeed import fallback, tensor_parallel
from tileweave_deepspeed.experts import ExpertLayout, probe_experts, why_wrapped

_RUNS_STOCK = "its layer runs DeepSpeed's own forward"
_EVENLY = (
    "Keep them in one optimizer group (max_group_size=None in split_params_into_different_moe_"
    "groups_for_optimizer), and leave round_robin_gradients off."
)

_numbers: WeakKeyDictionary[Any, count] = WeakKeyDictionary()
"""By expert group, whose ranks set their layers up together, and so in one order."""


class MoE(stock.MoE):
    """Takes the arguments of `deepspeed.moe.layer.MoE`, and five keywords of `mega_moe`.

    Returns `(output, l_aux, exp_counts)`. The expert must compute one of `mega_moe`'s.
    """

    def __init__(
        self,
        *args: Any,
        backend: str = "auto",
        transport: str = "auto",
        capacity: int | None = None,
        timeout: float | None = None,
        fp8: str | None = None,
        **kwargs: Any,
    ) -> None:
        keywords = MoeKeywords(backend, transport, capacity, timeout, fp8=fp8)
        super().__init__(*args, **kwargs)
        _convert({"the layer": self}, keywords)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """The engine calls this on every rank, once the weights have their dtype and device."""
        super().set_deepspeed_parallelism(use_data_before_expert_parallel_)
        routed = self.deepspeed_moe
        routed.label = f"MoE layer number {next(_numbers.setdefault(routed.ep_group, count()))}"
        if not isinstance(routed, MegaMoELayer):
            fallback.on_any_rank("it was left stock", self.expert_group_name)
            return
        if reason := fallback.on_any_rank(routed.why_stock(), self.expert_group_name):
            warn_once(reason, _RUNS_STOCK)
            routed.runs_stock = not fallback.is_single_rank()  # Alone, each forward can choose.
            routed.gate._set_ep_group(routed.ep_group)
            return
        if routed.num_shards not in (1, tensor_parallel.group_size()):
            raise ValueError(
                f"the expert returns {routed.num_shards} times the output of its own weights, but "
                f"the tensor-parallel size is {tensor_parallel.group_size()}. Pass "
                "deepspeed.initialize the mpu that the expert is sharded over."
            )
        routed.pack()


def replace_moe[Model: nn.Module](
    model: Model,
    *,
    backend: str = "auto",
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float | None = None,
    fp8: str | None = None,
) -> Model:
    """Converts every `deepspeed.moe.layer.MoE` in place. Call it before `deepspeed.initialize`.

    The parameters stay the same objects. If any layer is refused, none is changed.
    """
    keywords = MoeKeywords(backend, transport, capacity, timeout, fp8=fp8)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, stock.MoE)}
    if not layers:
        raise ValueError(
            f"model={type(model).__name__} has no deepspeed.moe.layer.MoE layer. For a Hugging "
            "Face model use tileweave_transformers.apply, or replace_autoep with AutoEP."
        )
    _convert(layers, keywords)
    return model


def _convert(layers: dict[str, stock.MoE], keywords: MoeKeywords) -> None:
    for name, layer in layers.items():
        try:
            _check(layer)
        except ValueError as error:
            raise ValueError(f"layer {name or 'model'!r}: {error}") from error
    report = Report("tileweave_deepspeed")
    for name, layer in layers.items():
        if not isinstance(layer, MoE):
            layer.__class__ = _with_mega_moe(type(layer))
        routed = layer.deepspeed_moe
        # `copy.deepcopy` drops these tags, and DeepSpeed would then average different experts.
        for weight in routed.experts.parameters():
            weight.allreduce, weight.group_name = False, layer.expert_group_name
        reason = why_wrapped(routed.experts)
        if reason := reason or swap_class("deepspeed_moe", routed, MOELayer, MegaMoELayer):
            report.leave(name, reason)
            continue
        routed.keywords, routed.kinds = keywords, [type(part) for part in routed.experts.modules()]
        routed.has_expert_tensor_parallelism = layer.enable_expert_tensor_parallelism
        routed.pack()
        report.swapped["MoE layers"] += 1
    report.log()


def _with_mega_moe(layer_class: type) -> type:
    """A user's subclass keeps its methods, and reaches ours through `super()`."""
    return MoE if layer_class is stock.MoE else type(layer_class.__name__, (layer_class, MoE), {})


def _check(layer: stock.MoE) -> None:
    routed = layer.deepspeed_moe
    if type(routed) not in (MOELayer, MegaMoELayer):
        raise ValueError(
            f"deepspeed_moe is a {type(routed).__name__}, whose forward would be lost. "
            "Only DeepSpeed's own MOELayer can be replaced."
        )
    if routed.ep_group is not None:
        raise ValueError(
            "it has been through deepspeed.initialize, whose optimizer may own its weights. "
            "Call replace_moe before deepspeed.initialize."
        )
    if not why_wrapped(routed.experts):
        _probe(routed, layer.enable_expert_tensor_parallelism)


def _probe(routed: Any, may_be_sharded: bool) -> None:
    """Notes on the layer what its experts compute, and in which state."""
    routed.layout, experts = None, routed.experts
    try:
        size = routed.gate.wg.in_features
        routed.layout, routed.num_shards = probe_experts(
            experts.deepspeed_experts, size, may_be_sharded
        )
    finally:
        routed.num_weights = _num_weights(experts.modules())
        routed.constants = [constants_of(part) for part in experts.modules()]


def _num_weights(parts: Iterable[nn.Module]) -> int:
    return sum(weight is not None for part in parts for weight in part._parameters.values())


class MegaMoELayer(MOELayer):
    """A stock `MOELayer` becomes one of these in place. Its gate and experts are untouched."""

    layout: ExpertLayout
    num_shards: int
    num_weights: int
    has_expert_tensor_parallelism: bool
    keywords: MoeKeywords
    kinds: list[type]
    """The class of each module among the experts, when they were found to compute `layout`."""
    constants: list[dict[str, Any]]
    runs_stock = False
    label: str | None = None

    def _set_ep_group(self, ep_group: Any) -> None:
        # The gate gets no group: it would only use it to agree on a size to pad to.
        self.ep_group = ep_group

    def why_stock(self) -> str | None:
        """Why MegaMoe would not give the experts' values. A new constant has them probed again."""
        parts = [*self.experts.modules()]
        for part, kind in zip_longest(parts, self.kinds):
            if reason := why_not_plain("an expert", part, kind):
                return reason
        is_same = _num_weights(parts) == self.num_weights
        if not (is_same and all(map(has_constants, parts, self.constants))):
            with suppress(ValueError):
                _probe(self, self.has_expert_tensor_parallelism)
        return None if self.layout else "an expert computes something that MegaMoe lacks"

    def _needs_stock(self) -> bool:
        """A rank that shares the layer with others cannot change its choice by itself."""
        if (reason := self.why_stock()) is None:
            return False
        if self.ep_group is None or fallback.is_single_rank():
            warn_once(reason, _RUNS_STOCK)
            return True
        raise ValueError(
            f"{reason} since deepspeed.initialize, where the ranks chose MegaMoe, which would "
            "ignore that. Wrap, hook or change the experts before deepspeed.initialize."
        )

    def weights(self, name: str) -> list[Tensor]:
        return [expert.get_parameter(name) for expert in self.experts.deepspeed_experts]

    def pack(self) -> None:
        """Only before an optimizer has moved the weights into its own buffers."""
        for name in self.layout.names:
            stacking.pack(self.weights(name))

    def forward(self, hidden_states: Tensor, used_token: Tensor | None = None) -> Tensor:
        if self.ep_size > 1 and self.ep_group is None:
            raise RuntimeError(
                f"ep_size={self.ep_size} needs process groups: call deepspeed.initialize, or the "
                "layer's set_deepspeed_parallelism, before its first forward."
            )
        if self.runs_stock or self._needs_stock():
            return super().forward(hidden_states, used_token)
        if self.wall_clock_breakdown:
            self.timers(MOE_TIMER).start()
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        # Routes come as [K, T], with id -1 where one was dropped.
        self.l_aux, _, _, ids, _, weights, self.exp_counts = self.gate(x, used_token, True)
        routes = x, ids.t(), weights.t()
        if self.num_shards > 1:
            output = tensor_parallel.sum_shards(self._run_experts, *routes)
        elif self.has_expert_tensor_parallelism:
            output = self._run_experts(*routes)
        else:
            output = tensor_parallel.split_tokens(self._run_experts, *routes)
        if self.wall_clock_breakdown:
            self.timers(MOE_TIMER).stop()
            self.time_moe = self.timers(MOE_TIMER).elapsed(reset=False)
        return output.reshape(hidden_states.shape)

    def _run_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        stacked = {name: stacking.stack(self.weights(name), _EVENLY) for name in self.layout.names}
        return tileweave.mega_moe(
            x,
            ids,
            weights,
            **self.layout.arguments(stacked),
            ep_group=self.ep_group if self.ep_size > 1 else None,
            layer=self.label,
            **self.keywords.for_moe(),
        )
