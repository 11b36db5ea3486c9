"""Finds out which of Tileweave's activations a framework's experts compute, by running both."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from tileweave import Activation
from tileweave_kernels.reference.moe import activation_reference
from tileweave_plan.moe.activation import GATED

CONSTANTS = "constants are read from attributes with 'limit', 'alpha' or 'cap' in their names"
_QUICK_GELU = 1.702
# The large values reach any clamp, and the small ones tell SiLU from its look-alikes.
_PROBE_VALUES = (-4096.0, -64.0, -9.0, -3.0, -1.0, -0.25, 0.5, 1.5, 4.0, 9.0, 64.0, 4096.0)


def candidates(experts: nn.Module, gated: bool) -> Iterator[Activation]:
    """With the constants that the module or a part of it declares. The plainest come first."""

    def declared(word: str, *usual: float | None) -> list[float | None]:
        values = (
            v for m in experts.modules() for n in dir(m) if word in n for v in [getattr(m, n, 0)]
        )
        return [*dict.fromkeys([*usual, *(v for v in values if type(v) in (int, float) and v > 0)])]

    limits, caps = declared("limit", None), [*declared("cap"), None]
    choices: dict[str, Iterable[Any]] = {
        "gate_cap": caps,
        "up_cap": caps if gated else [None],
        "interleaved": (False, True),
        "offset": (0, 1),
        "name": GATED if gated else GATED.values(),
        "alpha": declared("alpha", 1, _QUICK_GELU),
        "limit_after": (False, True),
        "limit": limits,
    }
    for values in product(*choices.values()):
        with suppress(ValueError):  # Not every combination is an activation.
            yield Activation(**dict(zip(choices, values, strict=True)))


def probe_activation(
    function: Callable[[Tensor], Tensor], experts: nn.Module, gated: bool
) -> Activation | None:
    """`function` takes the first matmul's outputs."""
    values = torch.tensor(_PROBE_VALUES, dtype=torch.float32, device="cpu")
    z = values[
        torch.randint(
            len(values), (16, 256), generator=torch.Generator().manual_seed(0), device="cpu"
        )
    ]
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        actual = function(z.clone())
    for activation in candidates(experts, gated):
        expected = activation_reference(z, activation)
        # GELU's forms round differently where their share is near zero.
        slack = activation_reference(z.abs(), activation).abs().clamp(min=1)
        if (
            actual.shape == expected.shape
            and ((actual - expected).abs() <= 2e-6 * slack + 1e-5 * expected.abs()).all()
        ):
            return activation
    return None
