"""The "tileweave" experts implementation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

import tileweave

NAME = "tileweave"

# Flags that `use_experts_implementation` sets: the value we need, and what the other one means.
_REQUIRED_FLAGS = {
    "has_gate": (True, "they have no gate projection"),
    "has_bias": (False, "their projections have biases"),
    "has_post_expert_norm": (False, "they normalise each expert's output"),
    "is_concatenated": (True, "their gate and up rows are interleaved"),
}
# The large values reach any clamp, and the small ones tell SiLU from its look-alikes.
_PROBE_VALUES = (-4096.0, -64.0, -9.0, -3.0, -1.0, -0.25, 0.5, 1.5, 4.0, 9.0, 64.0, 4096.0)


@dataclass(frozen=True)
class Settings:
    swiglu_limit: float | None
    backend: str = "auto"


def is_experts(module: nn.Module) -> bool:
    """Whether the module's forward goes through transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def checked_limit(experts: Any, name: str) -> float | None:
    """The SwiGLU limit of experts that MegaMoe can compute. Any others raise ValueError."""

    def refusal(reason: str) -> ValueError:
        return ValueError(
            f"{name} ({type(experts).__name__}) cannot run on MegaMoe: {reason}. "
            "Keep one of transformers' own experts implementations for this model."
        )

    for flag, (required, meaning) in _REQUIRED_FLAGS.items():
        if getattr(experts, flag, required) != required:
            raise refusal(f"{meaning} ({flag}={not required})")
    for weight_name in ("gate_up_proj", "down_proj"):
        weight = getattr(experts, weight_name, None)
        if not isinstance(weight, Tensor):
            raise refusal(f"they have no {weight_name} tensor")
        if not weight.is_floating_point() or weight.element_size() == 1:
            raise refusal(f"{weight_name} is quantised to {weight.dtype}")
    if any(True for _ in getattr(getattr(experts, "act_fn", None), "parameters", tuple)()):
        raise refusal("their activation (act_fn) has parameters")

    gate, up = torch.cartesian_prod(*[torch.tensor(_PROBE_VALUES, device="cpu").float()] * 2).T
    with torch.no_grad():
        actual = experts._apply_gate(torch.stack([gate, up], dim=-1)).flatten()
    declared = (getattr(experts, attribute, None) for attribute in ("limit", "swiglu_limit"))
    for limit in (None, *(float(value) for value in declared if isinstance(value, int | float))):
        bound = torch.inf if limit is None else limit
        expected = functional.silu(gate.clamp(max=bound)) * up.clamp(-bound, bound)
        if torch.allclose(actual, expected, rtol=1e-5, atol=1e-6):
            return limit
    raise refusal("_apply_gate is not silu(gate) * up, with or without a clamp before the SiLU")


def experts_forward(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    # A model loaded with experts_implementation="tileweave" has not been through `apply`.
    if not hasattr(self, "_tileweave"):
        self._tileweave = Settings(checked_limit(self, "experts"))
    settings, gate_up = self._tileweave, self.gate_up_proj
    return tileweave.mega_moe(
        hidden_states,
        top_k_index.masked_fill(top_k_index == len(gate_up), -1),  # transformers' "no route".
        top_k_weights,
        gate_up,
        self.down_proj,
        layout="EIO" if self.is_transposed else "EOI",
        swiglu_limit=settings.swiglu_limit,
        backend=settings.backend,
    )


ExpertsInterface.register(NAME, experts_forward)
