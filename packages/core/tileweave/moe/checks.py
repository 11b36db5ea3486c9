"""Checks the arguments of `mega_moe` and `grouped_experts`, and brings them into one form."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave.machinery import ACTIVATION_DTYPES
from tileweave_plan.moe import Activation

_LARGEST_LIMIT = torch.finfo(torch.float32).max
_CHOICES = {
    "layout": ("EOI", "EIO"),
    "transport": ("auto", "collective", "push", "pull"),
    "launch": ("auto", "megakernel", "staged"),
}


class MoeOptions(NamedTuple):
    layout: str
    activation: Activation
    backend: str
    launch: str
    rows: str = "routed"
    """Or "sorted" or "reversed", for `grouped_experts`: counts then stand in for `topk_ids`."""

    @classmethod
    def of(
        cls, layout: str, swiglu_limit: Any, backend: str, launch: str, rows: str = "routed"
    ) -> "MoeOptions":
        """From the checked keywords, which is also how the operators take them."""
        limit = None if swiglu_limit is None else float(swiglu_limit)
        return MoeOptions(layout, Activation(limit=limit), backend, launch, rows)

    def flat(self) -> tuple[str, float | None, str, str, str]:
        return self.layout, self.activation.limit, self.backend, self.launch, self.rows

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
    """[gate_up, down] or [gate, up, down], in `options.layout`"""
    main_grads: list[Tensor]
    """Empty, or one for each of `experts`."""
    options: MoeOptions


def check_options(swiglu_limit: Any, backend: Any = "auto", **choices: Any) -> None:
    if not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} must be a backend's name, or 'auto'")
    for name, value in choices.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name}={value!r} is unknown; use one of {_CHOICES[name]}")
    if swiglu_limit is None:
        return
    if isinstance(swiglu_limit, bool) or not isinstance(swiglu_limit, Real):
        raise TypeError(f"swiglu_limit={swiglu_limit!r} must be a number, or None for no limit")
    if swiglu_limit <= 0 or not swiglu_limit <= _LARGEST_LIMIT:
        raise ValueError(
            f"swiglu_limit={swiglu_limit!r} must be positive and finite in float32; "
            "use None for no limit"
        )


def make_call(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up_weight: Tensor | Sequence[Tensor],
    down_weight: Tensor,
    main_grads: Sequence[Tensor] | None,
    options: MoeOptions,
) -> MoeCall:
    experts, names = _name_experts(gate_up_weight, down_weight), options.names
    is_routed = options.rows == "routed"
    _check_tensors({names.x: x, names.routes: topk_ids, names.weights: topk_weights, **experts})
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = _autocast(x, dtype)
        experts = {name: _autocast(weight, dtype) for name, weight in experts.items()}
    _check_dtypes(x, topk_ids, topk_weights, experts, names)
    (_check_routes if is_routed else _check_rows)(x, topk_ids, topk_weights)
    _check_expert_shapes(x.shape[-1], experts, options)
    if main_grads is not None:
        _check_main_grads(main_grads, experts)
    if not is_routed:
        _check_counts(topk_ids, len(down_weight))
        topk_weights = topk_weights[:, None]
    elif x.dim() != 2:
        x, topk_ids, topk_weights = (
            t.reshape(-1, t.shape[-1]) for t in (x, topk_ids, topk_weights)
        )
    return MoeCall(x, topk_ids, topk_weights, [*experts.values()], [*(main_grads or ())], options)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in ACTIVATION_DTYPES else tensor


def _name_experts(gate_up: Tensor | Sequence[Tensor], down: Tensor) -> dict[str, Tensor]:
    if isinstance(gate_up, Tensor):
        return {"gate_up_weight": gate_up, "down_weight": down}
    if not isinstance(gate_up, (tuple, list)) or len(gate_up) != 2:
        raise TypeError(
            f"gate_up_weight is a {type(gate_up).__name__}; pass one tensor or a (gate, up) pair"
        )
    return {"gate_up_weight[0]": gate_up[0], "gate_up_weight[1]": gate_up[1], "down_weight": down}


def _check_tensors(tensors: dict[str, Tensor]) -> None:
    first, x = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        if tensor.layout != torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; pass a dense tensor")
        if tensor.device != x.device and not (name == _SORTED.routes and tensor.is_cpu):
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


def _check_expert_shapes(hidden_size: int, experts: dict[str, Tensor], options: MoeOptions) -> None:
    down, layout = experts["down_weight"], options.layout
    hidden_axis, width_axis = (1, 2) if layout == "EOI" else (2, 1)
    if down.dim() != 3 or down.shape[hidden_axis] != hidden_size or down.numel() == 0:
        wanted = "[L, H, I]" if layout == "EOI" else "[L, I, H]"
        raise ValueError(
            f"down_weight has shape {tuple(down.shape)}; layout={layout!r} needs {wanted} with "
            f"H = {hidden_size}, the last axis of {options.names.x}, and no empty axis"
        )
    outputs = down.shape[width_axis] * (2 if len(experts) == 2 else 1)
    matrix = (outputs, hidden_size) if layout == "EOI" else (hidden_size, outputs)
    for name, weight in experts.items():
        if name != "down_weight" and weight.shape != (down.shape[0], *matrix):
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}; with layout={layout!r} and down_weight "
                f"of shape {tuple(down.shape)} it must be {(down.shape[0], *matrix)}"
            )


def _check_main_grads(main_grads: Sequence[Tensor], experts: dict[str, Tensor]) -> None:
    if not isinstance(main_grads, (tuple, list)) or len(main_grads) != len(experts):
        raise TypeError(f"main_grads must be a tuple with one tensor for each of {list(experts)}")
    for index, (name, weight) in enumerate(experts.items()):
        grad = main_grads[index]
        if not isinstance(grad, Tensor) or grad.dtype != torch.float32:
            found = grad.dtype if isinstance(grad, Tensor) else type(grad).__name__
            raise TypeError(f"main_grads[{index}] is {found}; pass a float32 tensor")
        if grad.shape != weight.shape or grad.device != weight.device:
            raise ValueError(
                f"main_grads[{index}] has shape {tuple(grad.shape)} on {grad.device}; it must be "
                f"like {name}, {tuple(weight.shape)} on {weight.device}"
            )
        if any(grad.stride(axis) == 0 and grad.shape[axis] > 1 for axis in range(3)):
            raise ValueError(
                f"main_grads[{index}] has strides {grad.stride()}, so its elements share memory; "
                "pass a tensor that is not expanded"
            )
