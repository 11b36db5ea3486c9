"""What an expert computes between its two matmuls."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

GATED = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
    "reglu": "relu",
    "reglu2": "relu2",
}
"""Each gated activation's function, whose own name is the activation without a gate."""
NAMES = (*GATED, *GATED.values())

_LARGEST = 3.4028234663852886e38
_OPTIONAL = ("limit", "gate_cap", "up_cap")


def as_float(name: str, value: Any, positive: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} must be a number")
    magnitude: Any = abs(value)
    if not magnitude <= _LARGEST or (positive and value <= 0):
        raise ValueError(f"{name}={value!r} must be {'positive and ' * positive}finite in float32")
    return float(value)


@dataclass(frozen=True)
class Activation:
    """f(g) * (u + offset), for the gate g and the up projection u. Without a gate it is f(z).

    Every f(g) is g times a share, such as sigmoid(g). A cap c turns a value v into c * tanh(v / c).
    """

    name: str = "swiglu"
    limit: float | None = None
    """Clamps g from above, and u from both sides."""
    limit_after: bool = False
    """Clamps f(g) in place of g."""
    alpha: float = 1.0
    """SiLU's share is sigmoid(alpha * g)."""
    offset: float = 0.0
    gate_cap: float | None = None
    """Caps the g that the share multiplies. Without a gate it caps z, for the share too."""
    up_cap: float | None = None
    interleaved: bool = False
    """The first matmul's outputs are g, u, g, u, and not all g and then all u."""

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ValueError(f"activation={self.name!r} is unknown; use one of {NAMES}")
        for name in ("limit_after", "interleaved"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name}={value!r} must be True or False")
        for name in ("alpha", "offset", *_OPTIONAL):
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                object.__setattr__(self, name, as_float(name, value, name != "offset"))
        if self.limit_after and self.limit is None:
            raise ValueError("limit_after=True needs a limit")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha={self.alpha} is for 'swiglu' and 'silu', not {self.name!r}")
        for name in () if self.gated else ("offset", "up_cap", "interleaved"):
            if value := getattr(self, name):
                raise ValueError(f"{name}={value} needs a gate, and {self.name!r} has none")

    @property
    def gated(self) -> bool:
        return self.name in GATED

    @property
    def function(self) -> str:
        return GATED.get(self.name, self.name)

    @property
    def arity(self) -> int:
        """The first matmul's outputs for each of the second's inputs."""
        return 2 if self.gated else 1

    @property
    def halves(self) -> int:
        """The blocks that those outputs lie in."""
        return 1 if self.interleaved else self.arity
