"""Turns a caller's mistake into an error that names the argument, the value and the fix."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave.moe.packed import check_packed, expanded_shape
from tileweave.tensors import ACTIVATION_DTYPES, MOST_ROWS, check_dense
from tileweave_kernels.common.moe import SCALES_OF
from tileweave_plan.moe.activation import Activation, as_float
from tileweave_plan.moe.packing import Packing
from tileweave_plan.moe.spec import FP8_RECIPES

_CHOICES = {
    "layout": ("EOI", "EIO"),
    "launch": ("auto", "megakernel", "staged"),
    "fp8": (None, *FP8_RECIPES),
}
_PARAMETERS = {
    "up": "gate_up_weight[1]",
    "w2": "down_weight",
    **dict.fromkeys(("w1_scales", "up_scales"), "the scales of gate_up_weight"),
    "w2_scales": "the scales of down_weight",
    "bias1": "gate_up_bias",
    "bias2": "down_bias",
    **{f"lora_{factor}{n + 1}": f"lora[{n}].{factor}" for factor in "ab" for n in (0, 1)},
}
_ROUTED = {"call": "mega_moe", "x": "x", "ids": "topk_ids", "weights": "topk_weights"}
_SORTED = {
    "call": "grouped_experts",
    "x": "rows",
    "ids": "tokens_per_expert",
    "weights": "row_weights",
}


class Options(NamedTuple):
    layout: str
    activation: Activation
    backend: str
    launch: Any
    fp8: str | None
    rows: str
    """As in `PassSignature`."""
    names: tuple[str, ...]
    """The graph's, of the call's parameters."""
    scales: tuple[float, ...]
    """Of each matrix's LoRA."""
    packings: tuple[Packing | None, ...]
    """Of each matrix that is a `Packed`, in the caller's layout. Its parameter is its codes."""

    def packing_of(self, name: str) -> Packing | None:
        """If the parameter is a `Packed`'s codes or scales."""
        matrix = name.removesuffix("_scales")
        return self.packings[int(matrix == "w2")] if matrix in SCALES_OF else None

    def labels(self) -> dict[str, str]:
        """What the caller knows each tensor as."""
        first = "gate_up_weight[0]" if "up" in self.names else "gate_up_weight"
        labels = {"w1": first, "dy": "the gradient of y", **_PARAMETERS}
        return labels | (_ROUTED if self.rows == "routed" else _SORTED)


class Call(NamedTuple):
    x: Tensor
    ids: Tensor
    """Or the counts of sorted rows."""
    weights: Tensor
    parameters: Sequence[Tensor]
    main_grads: Sequence[Tensor | None] | None
    options: Options


def checked_options(
    layout: Any,
    activation: Any,
    limit: Any,
    backend: Any,
    launch: Any,
    fp8: Any,
    rows: str = "routed",
    names: tuple[str, ...] = (),
    scale1: Any = 1.0,
    scale2: Any = 1.0,
    packings: tuple[Packing | None, ...] = (None, None),
) -> Options:
    """From a caller's keywords. `limit` is `swiglu_limit`."""
    if not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} must be a backend's name, or 'auto'")
    for name, value in (("layout", layout), ("launch", launch), ("fp8", fp8)):
        if not isinstance(value, (str, bool, type(None))) or value not in _CHOICES[name]:
            raise ValueError(f"{name}={value!r} is unknown; use one of {_CHOICES[name]}")
    if fp8 and ("lora_a1" in names or "lora_a2" in names):
        raise ValueError(f"fp8={fp8!r} is not built for lora; leave out one of the two")
    if fp8 and any(packings):
        raise ValueError(f"fp8={fp8!r} is not built for Packed experts; leave it out")
    scales = (as_float("lora[0].scale", scale1, False), as_float("lora[1].scale", scale2, False))
    activation = _activation_of(activation, limit)
    return Options(layout, activation, backend, launch, fp8, rows, names, scales, packings)


def _activation_of(activation: Any, limit: Any) -> Activation:
    if isinstance(activation, str):
        activation = Activation(activation)
    if not isinstance(activation, Activation):
        raise TypeError(f"activation={activation!r} must be a name or a tileweave.Activation")
    if limit is None:
        return activation
    if activation.limit is not None:
        raise ValueError(f"swiglu_limit={limit!r} is given, and {activation} has its own")
    return replace(activation, limit=as_float("swiglu_limit", limit))


def check_call(call: Call, autocast: bool) -> None:
    """It reads no values and allocates nothing, and the compiler can trace it."""
    x, ids, weights, parameters, main_grads, options = call
    labels, named = options.labels(), dict(zip(options.names, parameters, strict=True))
    for name, tensor in {"x": x, "ids": ids, "weights": weights, **named}.items():
        check_dense(labels[name], tensor)
        on_host = name == "ids" and options.rows != "routed" and tensor.is_cpu
        if tensor.device != x.device and not on_host:
            raise ValueError(
                f"{labels[name]} is on device {tensor.device} and {labels['x']} on {x.device}; "
                "move them to one device"
            )
    for name, tensor in (("x", x), ("weights", weights)):
        if tensor.dtype not in ACTIVATION_DTYPES:
            raise TypeError(
                f"{labels[name]} has dtype {tensor.dtype}; use bfloat16, float16 or float32"
            )
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{labels['ids']} has dtype {ids.dtype}; use int32 or int64")
    for name, scales in SCALES_OF.items():
        if name in named and (packing := options.packing_of(name)):
            check_packed(labels[name], codes := named[name], named.pop(scales), packing)
            named[name] = x.new_empty(()).expand(expanded_shape(codes, packing))
    for name, tensor in named.items():
        if tensor.dtype not in (ACTIVATION_DTYPES if autocast else (x.dtype,)):
            raise TypeError(
                f"{labels[name]} has dtype {tensor.dtype} and {labels['x']} has {x.dtype}; "
                "cast one, or use autocast"
            )
    (_check_routes if options.rows == "routed" else _check_rows)(x, ids, weights)
    if weights.numel() > MOST_ROWS:
        raise ValueError(
            f"{labels['weights']} has {weights.numel()} routes; pass at most {MOST_ROWS} a call"
        )
    _check_parameters(named, x.shape[-1], labels, options)
    if options.rows != "routed" and ids.shape != named["w2"].shape[:1]:
        raise ValueError(
            f"tokens_per_expert has shape {tuple(ids.shape)}; it must have one count for each "
            f"expert of down_weight, ({len(named['w2'])},)"
        )
    if main_grads is not None:
        check_main_grads(main_grads, parameters, options)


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
    if rows.dim() != 2 or rows.shape[1] == 0:
        raise ValueError(f"rows has shape {tuple(rows.shape)}; it must be [R, H] with H at least 1")
    if weights.shape != rows.shape[:1]:
        raise ValueError(
            f"row_weights has shape {tuple(weights.shape)}; it must have one value for each row, "
            f"{tuple(rows.shape[:1])}"
        )


def _check_parameters(
    named: Mapping[str, Tensor], hidden_size: int, labels: Mapping[str, str], options: Options
) -> None:
    down, layout, activation = named["w2"], options.layout, options.activation
    hidden_axis, width_axis = (1, 2) if layout == "EOI" else (2, 1)
    if down.dim() != 3 or down.shape[hidden_axis] != hidden_size or down.numel() == 0:
        wanted = "[L, H, I]" if layout == "EOI" else "[L, I, H]"
        raise ValueError(
            f"down_weight has shape {tuple(down.shape)}; layout={layout!r} needs {wanted} with "
            f"H = {hidden_size}, the last axis of {labels['x']}, and no empty axis"
        )
    width, is_pair = down.shape[width_axis], "up" in named
    if is_pair and activation.halves != 2:
        raise TypeError(f"gate_up_weight is a pair; {activation} needs one tensor")
    outputs = activation.arity * width
    matrix = (width if is_pair else outputs, hidden_size)[:: 1 if layout == "EOI" else -1]
    shapes: dict[str, tuple[int, ...]] = {"bias1": (outputs,), "bias2": (hidden_size,)}
    for n, (rows, columns) in enumerate(((outputs, hidden_size), (hidden_size, width)), 1):
        if (a := named.get(f"lora_a{n}")) is not None:
            rank = max(a.shape[1], 1) if a.dim() == 3 else 1
            shapes[f"lora_a{n}"], shapes[f"lora_b{n}"] = (rank, columns), (rows, rank)
    for name, tensor in named.items():
        shape = (down.shape[0], *shapes.get(name, matrix))
        if name != "w2" and tensor.shape != shape:
            raise ValueError(
                f"{labels[name]} has shape {tuple(tensor.shape)}; with layout={layout!r}, "
                f"activation={activation.name!r} and down_weight of shape {tuple(down.shape)} "
                "it must be "
                f"{shape}"
            )


def check_main_grads(main_grads: Any, parameters: Sequence[Tensor], options: Options) -> None:
    labels = [options.labels()[name] for name in options.names]
    if not isinstance(main_grads, (tuple, list)) or len(main_grads) != len(labels):
        own = [label for label in labels if not label.startswith("the scales")]
        raise TypeError(f"main_grads must be a tuple with one tensor for each of {own}")
    for index, (label, grad, weight) in enumerate(zip(labels, main_grads, parameters, strict=True)):
        if grad is None and not weight.requires_grad:
            continue
        if not isinstance(grad, Tensor) or grad.dtype != torch.float32:
            found = grad.dtype if isinstance(grad, Tensor) else type(grad).__name__
            raise TypeError(
                f"main_grads[{index}] is {found}; pass a float32 tensor, "
                f"or None if {label} is frozen"
            )
        check_dense(f"main_grads[{index}]", grad)
        if grad.shape != weight.shape or grad.device != weight.device:
            raise ValueError(
                f"main_grads[{index}] has shape {tuple(grad.shape)} on {grad.device}; it must be "
                f"like {label}, {tuple(weight.shape)} on {weight.device}"
            )
        strides = grad.stride()
        if 0 in strides and any(n > 1 for n, s in zip(grad.shape, strides, strict=True) if not s):
            raise ValueError(
                f"main_grads[{index}] has strides {strides}, so its elements share memory; "
                "pass a tensor that is not expanded"
            )
