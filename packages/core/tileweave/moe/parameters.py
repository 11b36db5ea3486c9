"""The experts' tensors as callers pass them, and the checks of their shapes and `main_grads`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_plan.moe.activation import Activation, as_float


class Lora(NamedTuple):
    """Makes expert e's matrix W[e] + scale * b[e] @ a[e], in either `layout`."""

    a: Tensor
    """[L, rank, inputs]"""
    b: Tensor
    """[L, outputs, rank]"""
    scale: float = 1.0


ADDED = {
    "gate_up_bias": "bias1",
    "down_bias": "bias2",
    "lora[0].a": "lora_a1",
    "lora[0].b": "lora_b1",
    "lora[1].a": "lora_a2",
    "lora[1].b": "lora_b2",
}
"""The graph's name for each tensor that may follow the weights."""


def name_parameters(
    gate_up: Any, down: Any, gate_up_bias: Any = None, down_bias: Any = None, lora: Any = None
) -> tuple[dict[str, Tensor], tuple[float, ...]]:
    """The tensors by their names in messages, and each matrix's LoRA scale."""
    if isinstance(gate_up, Tensor):
        named = {"gate_up_weight": gate_up}
    elif isinstance(gate_up, (tuple, list)) and len(gate_up) == 2:
        named = {"gate_up_weight[0]": gate_up[0], "gate_up_weight[1]": gate_up[1]}
    else:
        raise TypeError(
            f"gate_up_weight is a {type(gate_up).__name__}; pass one tensor or a (gate, up) pair"
        )
    named["down_weight"], scales = down, [1.0, 1.0]
    for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
        if bias is not None:
            named[name] = bias
    if lora is not None and (not isinstance(lora, (tuple, list)) or len(lora) != 2):
        raise TypeError(
            f"lora is a {type(lora).__name__}; pass a pair, for gate_up_weight and down_weight, "
            "of a tileweave.Lora or None"
        )
    for index, factors in enumerate(lora or ()):
        if isinstance(factors, (tuple, list)) and len(factors) == 3:
            named[f"lora[{index}].a"], named[f"lora[{index}].b"], scale = factors
            scales[index] = as_float(f"lora[{index}].scale", scale, positive=False)
        elif factors is not None:
            raise TypeError(
                f"lora[{index}] is a {type(factors).__name__}; pass a tileweave.Lora, or None"
            )
    return named, tuple(scales)


def check_shapes(
    named: dict[str, Tensor], hidden_size: int, x: str, layout: str, activation: Activation
) -> None:
    down = named["down_weight"]
    hidden_axis, width_axis = (1, 2) if layout == "EOI" else (2, 1)
    if down.dim() != 3 or down.shape[hidden_axis] != hidden_size or down.numel() == 0:
        wanted = "[L, H, I]" if layout == "EOI" else "[L, I, H]"
        raise ValueError(
            f"down_weight has shape {tuple(down.shape)}; layout={layout!r} needs {wanted} with "
            f"H = {hidden_size}, the last axis of {x}, and no empty axis"
        )
    width, is_pair = down.shape[width_axis], "gate_up_weight" not in named
    if is_pair and activation.halves != 2:
        raise TypeError(f"gate_up_weight is a pair; {activation} needs one tensor")
    outputs = activation.arity * width
    matrix = (width if is_pair else outputs, hidden_size)[:: 1 if layout == "EOI" else -1]
    shapes: dict[str, tuple[int, ...]] = {"gate_up_bias": (outputs,), "down_bias": (hidden_size,)}
    for index, (rows, columns) in enumerate(((outputs, hidden_size), (hidden_size, width))):
        if (a := named.get(f"lora[{index}].a")) is not None:
            rank = max(a.shape[1], 1) if a.dim() == 3 else 1
            shapes[f"lora[{index}].a"], shapes[f"lora[{index}].b"] = (rank, columns), (rows, rank)
    for name, tensor in named.items():
        shape = (down.shape[0], *shapes.get(name, matrix))
        if name != "down_weight" and tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; with layout={layout!r}, activation="
                f"{activation.name!r} and down_weight of shape {tuple(down.shape)} it must be "
                f"{shape}"
            )


def checked_main_grads(main_grads: Sequence[Any], named: dict[str, Tensor]) -> list[Tensor]:
    """With an empty tensor for each None."""
    if not isinstance(main_grads, (tuple, list)) or len(main_grads) != len(named):
        raise TypeError(f"main_grads must be a tuple with one tensor for each of {list(named)}")
    grads = dict(zip(named, main_grads, strict=True))
    some_weight = any(grad is not None for name, grad in grads.items() if name not in ADDED)
    for index, (name, grad) in enumerate(grads.items()):
        weight = named[name]
        if grad is None and not weight.requires_grad and (name in ADDED or not some_weight):
            continue
        if not isinstance(grad, Tensor) or grad.dtype != torch.float32:
            found = grad.dtype if isinstance(grad, Tensor) else type(grad).__name__
            raise TypeError(
                f"main_grads[{index}] is {found}; pass a float32 tensor. None is for a frozen "
                "bias or factor, or for all the weights if they are frozen"
            )
        if grad.shape != weight.shape or grad.device != weight.device:
            raise ValueError(
                f"main_grads[{index}] has shape {tuple(grad.shape)} on {grad.device}; it must be "
                f"like {name}, {tuple(weight.shape)} on {weight.device}"
            )
        strides = grad.stride()
        if 0 in strides and any(n > 1 for n, s in zip(grad.shape, strides, strict=True) if not s):
            raise ValueError(
                f"main_grads[{index}] has strides {strides}, so its elements share memory; "
                "pass a tensor that is not expanded"
            )
    return [named[name].new_empty(0) if grad is None else grad for name, grad in grads.items()]
