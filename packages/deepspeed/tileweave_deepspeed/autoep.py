"""MegaMoe inside the layers that DeepSpeed's AutoEP builds."""

import dis
import inspect
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import deepspeed
import torch
from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer
from deepspeed.moe.ep_experts import GroupedExperts, apply_expert_activation
from torch import Tensor, nn

import tileweave
from tileweave_adapters.activations import probe_activation
from tileweave_adapters.modules import comes_from, swap_class, why_not_plain
from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import Report, warn_once
from tileweave_deepspeed import fallback, tensor_parallel

# AutoEP has no extension point, so we override private methods and must notice when they change.
_SIGNATURES = {
    "forward": ["self", "hidden_states"],
    "_forward": ["self", "hidden_states"],
    "_finalize_output": ["self", "output", "x", "hidden_states", "hdim"],
}
# All that the stock `_forward` touches. Any other name would be behaviour that ours lacks.
_FORWARD_USES = frozenset(
    """_deepep_route _finalize_output _fused_combine_checked _fused_row_weighting_checked
    _last_folding_dispatch_counters _run_experts _start_async_split_plan _wait_async_split_plan
    async_split_plan combine_impl comm_backend ep_group ep_size expert_bias folding_group_handles
    num_experts num_local_experts router row_weighting_impl score_apply tokens_per_expert top_k
    tp_group validate_folding_routing""".split()  # noqa: SIM905
)
_EXPERT_ATTRIBUTES = "w1 w2 w3 activation activation_alpha activation_limit grouped_mm_fn".split()  # noqa: SIM905


def replace_autoep[Engine: nn.Module](
    engine: Engine,
    *,
    backend: str = "auto",
    transport: str = "auto",
    capacity: int | None = None,
    timeout: float | None = None,
    fp8: str | None = None,
) -> Engine:
    """Converts every AutoEP layer in place. Call it on every rank, after `deepspeed.initialize`.

    The parameters stay the same objects. If any layer is refused, none is changed.
    """
    keywords = MoeKeywords(backend, transport, capacity, timeout, fp8=fp8)
    layers = {name: m for name, m in engine.named_modules() if isinstance(m, AutoEPMoELayer)}
    if not layers:
        raise ValueError(
            f"engine={type(engine).__name__} has no AutoEP layer. Enable expert_parallel in the "
            "DeepSpeed config, and pass the engine that deepspeed.initialize returns."
        )
    for name, layer in layers.items():
        if changes := list(_interface_changes(layer)):
            raise RuntimeError(
                f"AutoEP's private interface in DeepSpeed {deepspeed.__version__} is not the one "
                f"replace_autoep relies on: {'; '.join(changes)}. Install deepspeed==0.20.3."
            )
        if type(layer) not in (AutoEPMoELayer, MegaAutoEPLayer):
            raise ValueError(
                f"layer {name!r} is a {type(layer).__name__}, whose methods would be lost. "
                "Use a stock layer."
            )
        if reason := _why_unsupported(layer):
            raise ValueError(f"layer {name!r} cannot run on MegaMoe: {reason}")
    report = Report("tileweave_deepspeed")
    for name, layer in layers.items():
        # Both subclasses answer the stock calls too, so a layer that is left needs no undoing.
        reason = swap_class("experts", layer.experts, GroupedExperts, MegaGroupedExperts)
        reason = fallback.on_any_rank(reason or _why_stock(layer.experts), layer.ep_group_name)
        layer.__class__, layer.keywords, layer.runs_stock = MegaAutoEPLayer, keywords, bool(reason)
        layer.label = name
        if reason:
            report.leave(name, reason)
            continue
        report.swapped["AutoEP layers"] += 1
        if layer.comm_backend == "deepep":
            warn_once("replace_autoep moves the tokens", "comm_backend='deepep' has no effect")
    report.log()
    return engine


def _interface_changes(layer: AutoEPMoELayer) -> Iterator[str]:
    for name, parameters in _SIGNATURES.items():
        method = getattr(AutoEPMoELayer, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            yield f"there is no AutoEPMoELayer.{name}({', '.join(parameters)})"
            return
    if "_forward" not in _uses(AutoEPMoELayer.forward):
        yield "AutoEPMoELayer.forward does not call _forward"
    if differences := _uses(AutoEPMoELayer._forward) ^ _FORWARD_USES:
        yield f"AutoEPMoELayer._forward differs in its use of {sorted(differences)}"
    if missing := [name for name in _EXPERT_ATTRIBUTES if not hasattr(_experts_in(layer), name)]:
        yield f"GroupedExperts lacks {missing}"


def _experts_in(layer: AutoEPMoELayer) -> nn.Module:
    """The module with the weights, inside any wrappers."""
    return next(
        (m for m in layer.experts.modules() if isinstance(m, GroupedExperts)), layer.experts
    )


def _uses(method: Any) -> set[str]:
    """The attributes of `self` that a method reads or writes."""
    steps = (step for step in dis.get_instructions(method) if step.opname != "EXTENDED_ARG")
    return {
        access.argval
        for load, access in pairwise(steps)
        if access.opname.endswith("_ATTR") and load.argrepr.rpartition(" ")[2] == "self"
    }


def _why_unsupported(layer: AutoEPMoELayer) -> str | None:
    experts: Any = _experts_in(layer)
    if _activation_of(experts) is None:
        return f"expert_activation={experts.activation!r} is none of Tileweave's activations."
    if layer.score_apply != "post":
        return f"score_apply={layer.score_apply!r} weights the experts' input. It needs 'post'."
    if experts.grouped_mm_fn is not None:
        return "its experts are quantised. Exclude them from quantization.subchannel."
    if getattr(layer, "dw_staging", None) is not None:
        return "deferred_dw_flush_period delays the weight gradients. Leave it unset."
    return None


def _activation_of(experts: Any) -> Any:
    """Ours, or None. It is probed again whenever its settings have changed."""
    form = (experts.activation, experts.activation_alpha, experts.activation_limit)
    if getattr(experts, "_tileweave_probe", (None,))[0] != form:
        found = probe_activation(
            lambda z: apply_expert_activation(*z.chunk(2, -1), *form, fused=False), experts, True
        )
        experts._tileweave_probe = form, found
    return experts._tileweave_probe[1]


def _why_stock(experts: nn.Module) -> str | None:
    """A wrapper or a hook expects AutoEP's call, on sorted rows."""
    if reason := why_not_plain("experts", experts, MegaGroupedExperts):
        return reason
    # DeepSpeed 0.20.4 multiplies through a child, which a quantiser replaces.
    for name, part in experts.named_children():
        if type(part).__module__ != GroupedExperts.__module__:
            return f"experts.{name} is a {type(part).__name__}"
        if reason := why_not_plain(f"experts.{name}", part, type(part)):
            return reason
        operation = getattr(part, "operation", None)
        if operation is not None and not comes_from(operation, "deepspeed.ops."):
            return f"experts.{name} has an operation of its own"
    others = {*experts._parameters, *experts._buffers} - {"w1", "w2", "w3"}
    return f"experts has a tensor {min(others)}" if others else None


class MegaGroupedExperts(GroupedExperts):
    """Reads the weights inside this module's call, which is where ZeRO-3 gathers them."""

    def forward(
        self, x: Tensor, *inputs: Any, mega_moe: dict | None = None, **stock: Any
    ) -> Tensor:
        """With `mega_moe`'s keywords, `inputs` are the ids and weights of the routes."""
        if mega_moe is None:
            return super().forward(x, *inputs, **stock)
        ids, weights = inputs
        gate, up, down = self.w1, self.w3, self.w2
        if not torch.is_autocast_enabled(x.device.type):
            gate, up, down = gate.to(x.dtype), up.to(x.dtype), down.to(x.dtype)  # As AutoEP does.
        return tileweave.mega_moe(
            x, ids, weights, (gate, up), down, activation=_activation_of(self), **mega_moe
        )


class MegaAutoEPLayer(AutoEPMoELayer):
    """A stock AutoEP layer becomes one of these in place, with its router and shared experts."""

    keywords: MoeKeywords
    runs_stock: bool
    label: str

    def _needs_stock(self) -> bool:
        """A rank that shares the layer with others cannot change its choice by itself."""
        if (reason := _why_stock(self.experts) or _why_unsupported(self)) is None:
            return False
        if fallback.is_single_rank():
            warn_once(reason, "its layer runs AutoEP's own forward")
            return True
        raise ValueError(
            f"layer {self.label!r} has changed since the ranks chose MegaMoe: "
            f"{reason.rstrip('.')}. Call replace_autoep again, on every rank."
        )

    def _forward(self, hidden_states: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if self.runs_stock or self._needs_stock():
            return super()._forward(hidden_states)
        hidden_size = hidden_states.shape[-1]
        x = hidden_states.reshape(-1, hidden_size)
        weights, ids, counts = self.router(x, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)
        ep_group = self.ep_group if self.ep_size > 1 else None
        keywords = {"ep_group": ep_group, "layer": self.label, **self.keywords.for_moe()}
        experts = partial(self.experts, mega_moe=keywords)
        if self.folding_group_handles is None:
            output = experts(x, ids, weights)
        else:
            output = _run_folded(experts, x, ids, weights)
        return self._finalize_output(output.view_as(hidden_states), x, hidden_states, hidden_size)


def _run_folded(
    experts: tensor_parallel.RoutedExperts, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """With AutoTP the engine divides the experts' gradients by the group's size. This undoes it."""
    size, scaled = tensor_parallel.group_size(), tensor_parallel.scale_gradient
    y = tensor_parallel.split_tokens(experts, scaled(x, 1 / size), ids, scaled(weights, 1 / size))
    return scaled(y, size)
