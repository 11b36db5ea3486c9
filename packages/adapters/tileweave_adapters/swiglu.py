"""The activation that a framework's experts are compared with."""

from torch import Tensor, nn
from torch.nn import functional

LIMIT_ATTRIBUTES = ("swiglu_limit", "limit")


def possible_limits(experts: nn.Module) -> list[float | None]:
    """No limit, and then each one that the module or a part of it declares."""
    declared = (getattr(m, name, None) for m in experts.modules() for name in LIMIT_ATTRIBUTES)
    return [None, *(float(v) for v in declared if isinstance(v, int | float) and v > 0)]


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return functional.silu(gate) * up
