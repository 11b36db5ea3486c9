"""What a backend provides for the routed expert FFN on one rank.

T tokens, H hidden size, I expert width, L experts, K routes a token.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from tileweave_plan.moe import MoeSpec

Layout = Literal["EOI", "EIO"]
Launch = Literal["auto", "megakernel", "staged"]


class Experts(NamedTuple):
    """Expert weights, or their gradients, as [expert, output, input] views with any strides."""

    gate_up: tuple[Tensor, ...]
    """One [L, 2I, H] with the gate first, or a gate and an up of [L, I, H]."""
    down: Tensor
    """[L, H, I]"""

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor], layout: str) -> "Experts":
        """From (gate_up, down) or (gate, up, down), as the caller stores them."""
        *gate_up, down = tensors if layout == "EOI" else [tensor.mT for tensor in tensors]
        return cls(tuple(gate_up), down)

    def halves(self) -> tuple[Tensor, ...]:
        """The gate and the up projection, [L, I, H] each."""
        return self.gate_up if len(self.gate_up) == 2 else self.gate_up[0].chunk(2, dim=1)


class Stacks(dict[str, Tensor]):
    """All of the experts' parameters, or the gradients that are wanted, by the graph's names.

    They are views as in `Experts`, and a bias has one input. Of a (gate, up) pair, "w1" is the gate
    and "up" the other. `Program` takes these in place of `Experts`.
    """

    @classmethod
    def of(cls, experts: Any, spec: MoeSpec) -> "Stacks":
        if isinstance(experts, Sealed):
            return experts.open(spec)
        if isinstance(experts, Stacks):
            return experts
        return cls(zip(("w1", "up"), experts.gate_up, strict=False), w2=experts.down)

    def parts(self, name: str) -> tuple[Tensor, ...]:
        return (self[name], self["up"]) if name == "w1" and "up" in self else (self[name],)

    @property
    def down(self) -> Tensor:
        return self["w2"]


class Sealed:
    """What a plug-in gets for `Experts` that are more than SwiGLU. It may hand them on to the torch
    backend's program. Code that reads them itself would leave out the rest, so that raises."""

    def __init__(self, stacks: Stacks, spec: MoeSpec, refusal: str) -> None:
        self._stacks, self._spec, self._refusal = stacks, spec, refusal

    def open(self, spec: MoeSpec) -> Stacks:
        if any(
            getattr(spec, n) != getattr(self._spec, n) for n in ("activation", "gate_up", "down")
        ):
            raise ValueError(self._refusal)
        return self._stacks

    def __getattr__(self, _: object) -> NoReturn:
        raise ValueError(self._refusal)

    __getitem__ = __getattr__


class MoeInputs(NamedTuple):
    """What both passes read."""

    x: Tensor
    """[T, H], contiguous"""
    weights: Tensor
    """[T, K] FP32, contiguous"""
    routing: Tensor
    """What `MoeProgram.route` returned."""
    experts: Experts
    swiglu_limit: float | None
    """That of the spec's activation."""


class WeightGrads(NamedTuple):
    """Where the backward puts the experts' gradients: added to what is there, or over it."""

    into: Experts
    accumulate: bool


class Grads(NamedTuple):
    """`WeightGrads` for any of the parameters."""

    into: Stacks
    accumulate: bool

    @classmethod
    def of(cls, grads: "WeightGrads | Grads | None", spec: MoeSpec) -> "Grads | None":
        return None if grads is None else cls(Stacks.of(grads.into, spec), grads.accumulate)


class MoeProgram(Protocol):
    """A backend's plans for one spec, ready to run. It keeps nothing from call to call."""

    def route(self, topk_ids: Tensor) -> Tensor:
        """Sorts contiguous [T, K] ids into an int32 table of `MoeKernels.routing_size` entries."""

    def forward(self, inputs: MoeInputs, z: Tensor | None) -> Tensor:
        """Returns y. Fills `z`, [T·K, 2I], with what the backward needs, if one is given."""

    def backward(
        self, inputs: MoeInputs, z: Tensor, dy: Tensor, weight_grads: WeightGrads | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of x and of the routing weights. `dy` is contiguous."""


class MoeKernels(Protocol):
    def routing_size(self, num_routes: int, num_experts: int) -> int:
        """The length of a routing table. Plain arithmetic: the compiler passes symbolic sizes."""

    def program(self, spec: MoeSpec, device: torch.device, launch: Launch) -> MoeProgram:
        """`launch` matters only to a backend that has more than one way to start a plan."""


def bad_expert_id(expert_id: int, num_experts: int) -> ValueError:
    return ValueError(
        f"topk_ids holds the expert id {expert_id}, outside [0, {num_experts}); "
        "use -1 for a slot with no route"
    )
