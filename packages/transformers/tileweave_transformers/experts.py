"""The "tileweave" experts implementation."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

import tileweave
from tileweave_adapters.modules import in_order_of_use, why_hooked, why_quantised
from tileweave_adapters.report import announce
from tileweave_adapters.swiglu import possible_limits, swiglu

NAME = "tileweave"

# Flags that `use_experts_implementation` sets: the value we need, and what the other one means.
_REQUIRED_FLAGS = {
    "has_gate": (True, "they have no gate projection"),
    "has_bias": (False, "their projections have biases"),
    "has_post_expert_norm": (False, "they normalise each expert's output"),
    "is_concatenated": (True, "their gate and up rows are interleaved"),
}
_WEIGHTS = ("gate_up_proj", "down_proj")
# The large values reach any clamp, and the small ones tell SiLU from its look-alikes.
_PROBE_VALUES = (-4096.0, -64.0, -9.0, -3.0, -1.0, -0.25, 0.5, 1.5, 4.0, 9.0, 64.0, 4096.0)


@dataclass
class Settings:
    swiglu_limit: float | None = None
    backend: str = "auto"
    stock: str = "eager"
    """The implementation to run while `why_stock` has a reason."""
    activation: type | None = None
    """The class of the `act_fn` that `swiglu_limit` was found with."""


def is_experts(module: nn.Module) -> bool:
    """Whether the module uses transformers' experts interface. Wrappers pass on its attributes."""
    return {"is_transposed", "has_gate"} <= vars(module).keys()


def settings_for(experts: Any, name: str, backend: str = "auto") -> Settings:
    """Raises ValueError for experts that MegaMoe cannot compute."""
    stock = experts.config._experts_implementation
    if stock == NAME:
        stock = getattr(experts, "_tileweave", Settings).stock
    settings = Settings(backend=backend, stock=stock or "eager")
    _check(experts, name, settings)
    return settings


def why_stock(experts: Any) -> str | None:
    """What keeps MegaMoe from giving transformers' values for now, or None."""
    activation = getattr(experts, "act_fn", None)
    if isinstance(activation, nn.Module) and (reason := why_hooked("act_fn", activation)):
        return reason
    for name in _WEIGHTS:
        if reason := why_quantised(name, getattr(experts, name)):
            return reason
    return None


def _check(experts: Any, name: str, settings: Settings) -> None:
    """Also finds the limit, by running the activation."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{name} ({type(experts).__name__}) cannot run on MegaMoe: {reason}. "
            "Keep one of transformers' own experts implementations for this model."
        )

    for flag, (required, meaning) in _REQUIRED_FLAGS.items():
        if getattr(experts, flag, required) != required:
            raise refusal(f"{meaning} ({flag}={not required})")
    for weight_name in _WEIGHTS:
        weight = getattr(experts, weight_name, None)
        if not isinstance(weight, Tensor):
            raise refusal(f"they have no {weight_name} tensor")
        if reason := why_quantised(weight_name, weight):
            raise refusal(reason)
    activation = getattr(experts, "act_fn", None)
    if any(True for _ in getattr(activation, "parameters", tuple)()):
        raise refusal("their activation (act_fn) has parameters")
    if why_stock(experts):
        return  # The probe would set off a hook. It runs once that is gone.

    gate, up = torch.cartesian_prod(*[torch.tensor(_PROBE_VALUES, device="cpu").float()] * 2).T
    with torch.no_grad():
        actual = experts._apply_gate(torch.stack([gate, up], dim=-1)).flatten()
    for limit in possible_limits(experts):
        if torch.allclose(actual, swiglu(gate, up, limit), rtol=1e-5, atol=1e-6):
            settings.swiglu_limit, settings.activation = limit, type(activation)
            return
    raise refusal("_apply_gate is not silu(gate) * up, with or without a clamp before the SiLU")


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    # A model loaded with experts_implementation="tileweave" has not been through `apply`.
    if not hasattr(self, "_tileweave"):
        self._tileweave = settings_for(self, "experts")
    settings = self._tileweave
    if reason := why_stock(self):
        announce(reason, f"those experts run transformers' {settings.stock!r} implementation")
        eager = inspect.unwrap(type(self).forward)
        stock = ALL_EXPERTS_FUNCTIONS.get_interface(settings.stock, eager)
        return stock(self, hidden_states, top_k_index, top_k_weights)
    if type(getattr(self, "act_fn", None)) is not settings.activation:
        _check(self, "experts", settings)

    x = hidden_states
    gate_up, down = in_order_of_use(self.gate_up_proj, self.down_proj)
    if not torch.is_autocast_enabled(x.device.type):
        # Like transformers' grouped_mm, it computes in the weights' dtype and returns the tokens'.
        dtype = torch.promote_types(gate_up.dtype, down.dtype)
        x, gate_up, down = x.to(dtype), gate_up.to(dtype), down.to(dtype)
    return tileweave.mega_moe(
        x,
        top_k_index.masked_fill(top_k_index == len(gate_up), -1),  # transformers' "no route".
        top_k_weights,
        gate_up,
        down,
        layout="EIO" if self.is_transposed else "EOI",
        swiglu_limit=settings.swiglu_limit,
        backend=settings.backend,
    ).to(hidden_states.dtype)


ExpertsInterface.register(NAME, experts_forward)
