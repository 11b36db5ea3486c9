"""Checks the arguments of `mega_moe` and `grouped_experts`, and brings them into one form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave.backends import check_fp8_backend
from tileweave.machinery import ACTIVATION_DTYPES
from tileweave.moe.parameters import ADDED, check_shapes, checked_main_grads, name_parameters
from tileweave_kernels.common.moe import Stacks
from tileweave_plan.moe.activation import Activation, activation_of
from tileweave_plan.moe.spec import FP8_RECIPES

_NUMBERS: dict[str, Callable[[float], Any]] = {
    "limit_after": bool,
    "interleaved": bool,
    "alpha": float,
    "offset": float,
    "gate_cap": lambda cap: cap or None,
    "up_cap": lambda cap: cap or None,
}
"""The fields of an activation that the operators take as a list, and how each is read back."""
_CHOICES = {
    "layout": ("EOI", "EIO"),
    "transport": ("auto", "collective", "push", "pull"),
    "launch": ("auto", "megakernel", "staged"),
    "fp8": (None, *FP8_RECIPES),
}


class MoeOptions(NamedTuple):
    layout: str
    activation: Activation
    backend: str
    launch: str
    rows: str = "routed"
    """Or "sorted" or "reversed", for `grouped_experts`: counts then stand in for `topk_ids`."""
    added: str = ""
    """The graph's names of the tensors that follow the weights, with spaces between them."""
    scales: tuple[float, ...] = (1.0, 1.0)
    """Of each matrix's LoRA."""
    fp8: str | None = None

    @classmethod
    def of(
        cls, activation: Any, swiglu_limit: Any, backend: Any, rows: str = "routed", **choices: Any
    ) -> "MoeOptions":
        """Checks a caller's keywords."""
        if not isinstance(backend, str):
            raise TypeError(f"backend={backend!r} must be a backend's name, or 'auto'")
        for name, value in choices.items():
            if value not in _CHOICES[name]:
                raise ValueError(f"{name}={value!r} is unknown; use one of {_CHOICES[name]}")
        activation = activation_of(activation, swiglu_limit)
        if fp8 := choices.get("fp8"):
            check_fp8_backend(fp8, backend)
        return MoeOptions(choices["layout"], activation, backend, choices["launch"], rows, fp8=fp8)

    def flat(self) -> tuple[Any, ...]:
        """As the operators take them."""
        activation = self.activation
        numbers = [float(getattr(activation, name) or 0) for name in _NUMBERS] + [*self.scales]
        first = (self.layout, activation.limit, self.backend, self.launch, self.rows)
        return *first, self.added, activation.name, numbers, self.fp8

    @classmethod
    def from_flat(
        cls,
        layout: str,
        limit: float | None,
        backend: str,
        launch: str,
        rows: str = "routed",
        added: str = "",
        name: str = "swiglu",
        numbers: Sequence[float] | None = None,
        fp8: str | None = None,
    ) -> "MoeOptions":
        values = zip(_NUMBERS.items(), numbers or (), strict=False)
        activation = Activation(name, limit, **{field: read(v) for (field, read), v in values})
        scales = tuple(numbers[-2:]) if numbers else (1.0, 1.0)
        return MoeOptions(layout, activation, backend, launch, rows, added, scales, fp8)

    def num_weights(self, tensors: Sequence[Any]) -> int:
        return len(tensors) - len(self.added.split())

    def stacks(self, tensors: Sequence[Tensor]) -> Stacks:
        """Of a `MoeCall`'s parameters, or of their gradients less the empty ones."""
        if len(tensors) == 2 and self.layout == "EOI" and tensors[0].dim() == 3:
            return Stacks(w1=tensors[0], w2=tensors[1])
        weights, stacks = (
            ("w1", "w2") if self.num_weights(tensors) == 2 else ("w1", "up", "w2"),
            Stacks(),
        )
        for name, tensor in zip((*weights, *self.added.split()), tensors, strict=True):
            if tensor.dim() == 2:
                stacks[name] = tensor[:, :, None]
            elif tensor.dim() == 3:
                stacks[name] = tensor.mT if name in weights and self.layout == "EIO" else tensor
        return stacks

    @property
    def names(self) -> "Names":
        return _ROUTED if self.rows == "routed" else _SORTED


class Names(NamedTuple):
    """Of the public call and its first arguments, for messages."""

    call: str
    x: str
    routes: str
    weights: str


_ROUTED = Names("mega_moe", "x", "topk_ids", "topk_weights")
_SORTED = Names("grouped_experts", "rows", "tokens_per_expert", "row_weights")


class MoeCall(NamedTuple):
    """A checked call, with the leading axes flattened."""

    x: Tensor
    """[T, H]"""
    topk_ids: Tensor
    """[T, K], or the [L] counts of sorted rows"""
    topk_weights: Tensor
    """[T, K]"""
    experts: list[Tensor]
    """[gate_up, down] or [gate, up, down], in `options.layout`, and then `options.added`"""
    main_grads: list[Tensor]
    """Empty, or one for each of `experts`: an empty tensor where no gradient is wanted."""
    options: MoeOptions

    @property
    def down(self) -> Tensor:
        return self.experts[self.options.num_weights(self.experts) - 1]

    def trained(self) -> list[bool]:
        """Which of `experts` get gradients. The weights get all theirs, or none."""
        wanted, count = (
            [t.requires_grad for t in self.experts],
            self.options.num_weights(self.experts),
        )
        return [any(wanted[:count])] * count + wanted[count:]


def make_call(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    parameters: Sequence[Any],
    main_grads: Sequence[Tensor | None] | None,
    options: MoeOptions,
) -> MoeCall:
    """`parameters` are the weights, the biases and `lora`, as the caller gave them."""
    (experts, scales), names = name_parameters(*parameters), options.names
    if added := " ".join([ADDED[name] for name in experts if name in ADDED]):
        options = options._replace(added=added, scales=scales)
    if options.fp8 and "lora" in added:
        raise ValueError(f"fp8={options.fp8!r} is not built for lora; leave out one of the two")
    is_routed = options.rows == "routed"
    _check_tensors({names.x: x, names.routes: topk_ids, names.weights: topk_weights, **experts})
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = _autocast(x, dtype)
        experts = {name: _autocast(weight, dtype) for name, weight in experts.items()}
    _check_dtypes(x, topk_ids, topk_weights, experts, names)
    (_check_routes if is_routed else _check_rows)(x, topk_ids, topk_weights)
    check_shapes(experts, x.shape[-1], names.x, options.layout, options.activation)
    grads = [] if main_grads is None else checked_main_grads(main_grads, experts)
    if not is_routed:
        _check_counts(topk_ids, len(experts["down_weight"]))
        topk_weights = topk_weights[:, None]
    elif x.dim() != 2:
        x, topk_ids, topk_weights = (
            t.reshape(-1, t.shape[-1]) for t in (x, topk_ids, topk_weights)
        )
    return MoeCall(x, topk_ids, topk_weights, [*experts.values()], grads, options)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in ACTIVATION_DTYPES else tensor


def _check_tensors(tensors: dict[str, Tensor]) -> None:
    first, x = next(iter(tensors.items()))
    device = getattr(x, "device", None)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; pass a dense tensor")
        if tensor.device != device and not (name == _SORTED.routes and tensor.is_cpu):
            raise ValueError(
                f"{name} is on device {tensor.device} and {first} on {x.device}; "
                "move them to one device"
            )


def _check_dtypes(
    x: Tensor, ids: Tensor, weights: Tensor, experts: dict[str, Tensor], names: Names
) -> None:
    for name, tensor in ((names.x, x), (names.weights, weights)):
        if tensor.dtype not in ACTIVATION_DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; use bfloat16, float16 or float32")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{names.routes} has dtype {ids.dtype}; use int32 or int64")
    for name, weight in experts.items():
        if weight.dtype != x.dtype:
            raise TypeError(
                f"{name} has dtype {weight.dtype} and {names.x} has {x.dtype}; cast one, or use "
                "autocast"
            )


def _check_routes(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be [..., H] with H at least 1")
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or ids.shape[-1] == 0:
        raise ValueError(
            f"topk_ids has shape {tuple(ids.shape)} and x has {tuple(x.shape)}; they must be "
            "[..., K] and [..., H] with the same leading axes and K at least 1"
        )
    if weights.shape != ids.shape:
        raise ValueError(
            f"topk_weights has shape {tuple(weights.shape)}; "
            f"it must have that of topk_ids, {tuple(ids.shape)}"
        )


def _check_rows(rows: Tensor, _: Tensor, weights: Tensor) -> None:
    if rows.dim() != 2 or rows.shape[1] == 0 or rows.shape[0] >= 2**31:
        raise ValueError(
            f"rows has shape {tuple(rows.shape)}; it must be [R, H] with R below 2**31 and H at "
            "least 1"
        )
    if weights.shape != rows.shape[:1]:
        raise ValueError(
            f"row_weights has shape {tuple(weights.shape)}; it must have one value for each row, "
            f"{tuple(rows.shape[:1])}"
        )


def _check_counts(counts: Tensor, num_experts: int) -> None:
    if counts.shape != (num_experts,):
        raise ValueError(
            f"tokens_per_expert has shape {tuple(counts.shape)}; it must have one count for each "
            f"expert of down_weight, ({num_experts},)"
        )
