"""The "tileweave" experts implementation."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

import tileweave
from tileweave_adapters.activations import CONSTANTS, recognise
from tileweave_adapters.modules import in_order_of_use, why_hooked, why_quantised
from tileweave_adapters.options import MoeKeywords
from tileweave_adapters.report import announce

NAME = "tileweave"
_DEFAULTS = MoeKeywords()


@dataclass
class Settings:
    keywords: MoeKeywords = _DEFAULTS
    layer: str | None = None
    stock: str = "eager"
    """The implementation to run while `why_stock` has a reason."""
    computes: tileweave.Activation | None = None
    activation: type | None = None
    """The class of the `act_fn` that `computes` was found with."""


def is_experts(module: nn.Module) -> bool:
    """Whether the module uses transformers' experts interface. Wrappers pass on its attributes."""
    return {"is_transposed", "has_gate"} <= vars(module).keys()


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def lora_slot(weight_name: str) -> str:
    """The attribute in which the experts find a `Lora` for that weight, during one call."""
    return f"_tileweave_lora_{weight_name}"


def settings_for(experts: Any, name: str | None, keywords: MoeKeywords) -> Settings:
    """Raises ValueError for experts that MegaMoe cannot compute."""
    stock = experts.config._experts_implementation if is_experts(experts) else None
    if stock == NAME:
        stock = getattr(experts, "_tileweave", Settings).stock
    settings = Settings(keywords, name, stock or "eager")
    _check(experts, settings)
    return settings


def why_stock(experts: Any) -> str | None:
    """What keeps MegaMoe from giving transformers' values for now, or None."""
    activation = getattr(experts, "act_fn", None)
    for module in activation.modules() if isinstance(activation, nn.Module) else ():
        if reason := why_hooked("act_fn", module):
            return reason
    for name in weight_names(experts):
        if reason := why_quantised(name, getattr(experts, name)):
            return reason
    return None


def _check(experts: Any, settings: Settings) -> None:
    """Also finds the activation, by running it."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{settings.layer or 'experts'} ({type(experts).__name__}) cannot run on MegaMoe: "
            f"{reason}. Keep one of transformers' own experts implementations for this model."
        )

    names, gated = weight_names(experts), getattr(experts, "has_gate", True)
    for name in (
        *names,
        *(f"{name}_bias" for name in names if getattr(experts, "has_bias", False)),
    ):
        weight = getattr(experts, name, None)
        if not isinstance(weight, Tensor):
            raise refusal(f"they have no {name} tensor")
        if reason := why_quantised(name, weight):
            raise refusal(reason)
    function: Any = getattr(experts, "act_fn", None)
    known = [repr(name) for name, kind in ACT2CLS.items() if kind is type(function)]
    called = f"_apply_gate, with {type(function).__name__}" if gated else type(function).__name__
    called = "_apply_gate" if function is None else " or ".join([called, *known])
    if any(True for _ in getattr(function, "parameters", tuple)()):
        raise refusal(f"their activation ({called}) has parameters")
    if why_stock(experts):
        return  # The probe would set off a hook. It runs once that is gone.

    def by_halves(z: Tensor) -> Tensor:
        gate, up = z.chunk(2, -1)
        return function(gate) * up

    whole = getattr(experts, "_apply_gate", by_halves) if gated else function
    settings.computes = recognise(whole, experts, gated)
    if settings.computes is None:
        raise refusal(f"their activation ({called}) is none of Tileweave's; its {CONSTANTS}")
    settings.activation = type(function)


def _settings(experts: Any) -> Settings:
    # A model loaded with experts_implementation="tileweave" has not been through `apply`.
    if not hasattr(experts, "_tileweave"):
        experts._tileweave = settings_for(experts, None, _DEFAULTS)
    return experts._tileweave


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    stock = _settings(self).stock
    if reason := why_stock(self):
        announce(reason, f"those experts run transformers' {stock!r} implementation")
        forward = ALL_EXPERTS_FUNCTIONS.get_interface(stock, inspect.unwrap(type(self).forward))
        return forward(self, hidden_states, top_k_index, top_k_weights)
    if not getattr(self, "has_post_expert_norm", False):
        return run(self, hidden_states, top_k_index, top_k_weights)
    # The norm comes before the routing weight, so each route goes as a token of its own.
    ids, x = top_k_index.reshape(-1, 1), hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    rows = run(self, x, ids, torch.ones_like(ids, dtype=torch.float32))
    rows = self._apply_post_expert_norm(rows, ids[:, 0].clamp(max=self.num_experts - 1))
    weights = top_k_weights.masked_fill(top_k_index == self.num_experts, 0)
    return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(hidden_states.dtype)


def run(experts: Any, x: Tensor, ids: Tensor, weights: Tensor, ep_group: Any = None) -> Tensor:
    """For experts that `why_stock` has nothing against."""
    settings, (first, second) = _settings(experts), weight_names(experts)
    if (
        settings.computes is None
        or type(getattr(experts, "act_fn", None)) is not settings.activation
    ):
        _check(experts, settings)
    has_bias = getattr(experts, "has_bias", False)
    names = [f"{first}_bias", first, f"{second}_bias", second] if has_bias else [first, second]
    tensors = dict(zip(names, in_order_of_use(*[getattr(experts, n) for n in names]), strict=True))
    # Like transformers' grouped_mm, it computes in the weights' dtype and returns the tokens'.
    dtype = torch.promote_types(tensors[first].dtype, tensors[second].dtype)

    def cast(tensor: Tensor) -> Tensor:
        return tensor if torch.is_autocast_enabled(x.device.type) else tensor.to(dtype)

    lora = [vars(experts).get(lora_slot(name)) for name in (first, second)]
    num_experts = len(tensors[first]) * (1 if ep_group is None else ep_group.size())
    return tileweave.mega_moe(
        cast(x),
        ids.masked_fill(ids == num_experts, -1),  # transformers' "no route".
        weights,
        cast(tensors[first]),
        cast(tensors[second]),
        layout="EIO" if is_transposed(experts) else "EOI",
        activation=settings.computes or "swiglu",
        gate_up_bias=cast(tensors[f"{first}_bias"]) if has_bias else None,
        down_bias=cast(tensors[f"{second}_bias"]) if has_bias else None,
        lora=[each and tileweave.Lora(cast(each.a), cast(each.b), each.scale) for each in lora],
        ep_group=ep_group,
        layer=settings.layer,
        **settings.keywords.for_moe(),
    ).to(x.dtype)


def is_transposed(experts: Any) -> bool:
    """Llama 4's are, and do not say so. Nor may we, since PEFT shapes its factors by that flag."""
    return getattr(experts, "is_transposed", True)


ExpertsInterface.register(NAME, experts_forward)
