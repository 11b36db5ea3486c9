"""The "tileweave" experts implementation."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

import tileweave
from tileweave_adapters.activations import CONSTANTS, probe_activation
from tileweave_adapters.modules import (
    constants_of,
    forward_of,
    has_constants,
    in_order_of_use,
    why_hooked,
    why_quantised,
)
from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import warn_once

NAME = "tileweave"
_DEFAULTS = MoeKeywords()
_INTERFACE_FILE = ExpertsInterface.get_interface.__code__.co_filename


class Probe(NamedTuple):
    """The experts' activation, if it is one of Tileweave's, and the state that it was found in."""

    activation: tileweave.Activation | None
    parts: tuple[Any, ...]
    constants: list[dict[str, Any]]


@dataclass
class Settings:
    keywords: MoeKeywords = _DEFAULTS
    layer: str | None = None
    stock: str = "eager"
    """The implementation to run while `why_stock` has a reason."""
    probe: Probe | None = None


def is_experts(module: nn.Module) -> bool:
    """Whether the module uses transformers' experts interface. Wrappers pass on its attributes."""
    return "is_transposed" in module.__dict__ and "has_gate" in module.__dict__


def calls_interface(experts: nn.Module) -> bool:
    """Whether their forward is transformers' own, which looks up the implementation."""
    code = getattr(forward_of(experts), "__code__", None)
    return code is not None and code.co_filename == _INTERFACE_FILE


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def settings_for(experts: Any, name: str | None, keywords: MoeKeywords = _DEFAULTS) -> Settings:
    """Raises ValueError for experts that MegaMoe cannot compute."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{name or 'experts'} ({type(experts).__name__}) cannot run on MegaMoe: {reason}. "
            "Keep one of transformers' own experts implementations for this model."
        )

    names = weight_names(experts)
    for each in (*names, *(f"{n}_bias" for n in names if getattr(experts, "has_bias", False))):
        weight = getattr(experts, each, None)
        if not isinstance(weight, Tensor):
            raise refusal(f"they have no {each} tensor")
        if reason := _why_unreadable(each, weight):
            raise refusal(reason)
        if isinstance(weight, tileweave.Packed) and keywords.fp8:
            raise refusal(f"{each} is packed, which fp8={keywords.fp8!r} is not built for")
    if any(module._parameters for module in _activation_modules(experts)):
        raise refusal(f"their activation ({_activation_name(experts)}) has parameters")
    probe = None if _why_hooked(experts) else _probe(experts)  # It would set off a hook.
    if probe and probe.activation is None:
        reason = f"their activation ({_activation_name(experts)}) is none of Tileweave's"
        raise refusal(f"{reason}; its {CONSTANTS}")
    stock = experts.config._experts_implementation if is_experts(experts) else None
    if stock == NAME:
        stock = getattr(experts, "_tileweave", Settings).stock
    return Settings(keywords, name, stock or "eager", probe)


def why_stock(experts: Any) -> str | None:
    """What keeps MegaMoe from giving transformers' values for now, or None."""
    if not hasattr(experts, "_tileweave"):  # They were switched by name, without `apply`.
        experts._tileweave = settings_for(experts, None)
    if reason := _why_hooked(experts):
        return reason
    for name in weight_names(experts):
        if reason := _why_unreadable(name, getattr(experts, name)):
            return reason
    settings = experts._tileweave
    if settings.probe is None or not _still_holds(settings.probe, experts):
        settings.probe = _probe(experts)
    return None if settings.probe.activation else "an activation is no longer one of Tileweave's"


def _why_unreadable(name: str, weight: Tensor) -> str | None:
    return None if isinstance(weight, tileweave.Packed) else why_quantised(name, weight)


def is_packed(experts: Any) -> bool:
    weights = (getattr(experts, name) for name in weight_names(experts))
    return any(isinstance(weight, tileweave.Packed) for weight in weights)


def _activation_modules(experts: Any) -> list[nn.Module]:
    function = getattr(experts, "act_fn", None)
    return [*function.modules()] if isinstance(function, nn.Module) else []


def _activation_name(experts: Any) -> str:
    if (function := getattr(experts, "act_fn", None)) is None:
        return "_apply_gate"
    gate = "_apply_gate, with " * getattr(experts, "has_gate", True)
    known = [repr(name) for name, kind in ACT2CLS.items() if kind is type(function)]
    return " or ".join([gate + type(function).__name__, *known])


def _why_hooked(experts: Any) -> str | None:
    for module in _activation_modules(experts):
        if reason := why_hooked("act_fn", module):
            return reason
    return None


def _parts(experts: Any) -> tuple[Any, ...]:
    """The functions that make up the activation."""
    gate = experts.__dict__.get("_apply_gate") or getattr(type(experts), "_apply_gate", None)
    return gate, *[forward_of(module) for module in _activation_modules(experts)]


def _still_holds(probe: Probe, experts: Any) -> bool:
    modules = experts, *_activation_modules(experts)
    return probe.parts == _parts(experts) and all(map(has_constants, modules, probe.constants))


@torch.compiler.disable(reason="the experts have changed; call tileweave_transformers.apply first")
def _probe(experts: Any) -> Probe:
    """Finds the activation by running it."""
    function: Any = getattr(experts, "act_fn", None)
    modules, gated = _activation_modules(experts), getattr(experts, "has_gate", True)

    def by_halves(z: Tensor) -> Tensor:
        gate, up = z.chunk(2, -1)
        return function(gate) * up

    whole = getattr(experts, "_apply_gate", by_halves) if gated else function
    found = None if any(m._parameters for m in modules) else probe_activation(whole, experts, gated)
    return Probe(found, _parts(experts), [constants_of(m) for m in (experts, *modules)])


def experts_forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    **lora: tileweave.Lora,
) -> Tensor:
    """`lora` comes from our `ParamWrapper`, under the names of the weights."""
    if reason := why_stock(self):
        stock = "eager" if is_packed(self) else self._tileweave.stock  # It takes one at a time.
        warn_once(reason, f"those experts run transformers' {stock!r} implementation")
        forward = ALL_EXPERTS_FUNCTIONS.get_interface(stock, inspect.unwrap(type(self).forward))
        return forward(self, hidden_states, top_k_index, top_k_weights, **lora)
    if not getattr(self, "has_post_expert_norm", False):
        return run(self, hidden_states, top_k_index, top_k_weights, **lora)
    # The norm comes before the routing weight, so each route goes as a token of its own.
    ids, x = top_k_index.reshape(-1, 1), hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    rows = run(self, x, ids, torch.ones_like(ids, dtype=torch.float32), **lora)
    rows = self._apply_post_expert_norm(rows, ids[:, 0].clamp(max=self.num_experts - 1))
    weights = top_k_weights.masked_fill(top_k_index == self.num_experts, 0)
    return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(hidden_states.dtype)


def run(
    experts: Any, x: Tensor, ids: Tensor, weights: Tensor, ep_group: Any = None, **lora: Any
) -> Tensor:
    """For experts that `why_stock` has just had nothing against."""
    settings, (first, second) = experts._tileweave, weight_names(experts)
    has_bias = getattr(experts, "has_bias", False)
    names = [f"{first}_bias", first, f"{second}_bias", second] if has_bias else [first, second]
    tensors = dict(zip(names, in_order_of_use(*[getattr(experts, n) for n in names]), strict=True))
    # Like transformers' grouped_mm, it computes in the weights' dtype and returns the tokens'.
    dtype = torch.promote_types(tensors[first].dtype, tensors[second].dtype)
    device = tensors[first].device  # The host's, for offloaded experts.

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(device, None if torch.is_autocast_enabled(device.type) else dtype)

    loras = lora.get(first), lora.get(second)
    num_experts = len(tensors[first]) * (1 if ep_group is None else ep_group.size())
    return tileweave.mega_moe(
        cast(x),
        ids.masked_fill(ids == num_experts, -1).to(device),  # transformers' "no route".
        weights.to(device),
        cast(tensors[first]),
        cast(tensors[second]),
        layout="EIO" if is_transposed(experts) else "EOI",
        activation=settings.probe.activation,
        gate_up_bias=cast(tensors[f"{first}_bias"]) if has_bias else None,
        down_bias=cast(tensors[f"{second}_bias"]) if has_bias else None,
        lora=[each and tileweave.Lora(cast(each.a), cast(each.b), each.scale) for each in loras],
        ep_group=ep_group,
        layer=settings.layer,
        **settings.keywords.for_moe(),
    ).to(x.device, x.dtype)


def is_transposed(experts: Any) -> bool:
    """Llama 4's are, and do not say so. Nor may we, since PEFT shapes its factors by that flag."""
    return getattr(experts, "is_transposed", True)


ExpertsInterface.register(NAME, experts_forward)
