"""Turns a caller's mistake into an error that names the argument, the value and the fix."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileweave.machinery import ACTIVATION_DTYPES, check_counts
from tileweave.mhc.run import Settings
from tileweave_kernels.common.mhc import MhcInputs, MhcOptions, MhcOutputs

_PREVIOUS = ("previous_output", "previous_post_mix", "previous_residual_mix")


def checked_settings(
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    num_iters: int = 20,
    projection_eps: float | None = None,
    eps_inside_sqrt: bool = True,
    round_mixes: bool = False,
    token_tile: int | None = None,
    backend: str = "auto",
) -> Settings:
    if projection_eps is None:
        projection_eps = norm_eps
    epsilons = {"hc_eps": hc_eps, "norm_eps": norm_eps, "projection_eps": projection_eps}
    for name, value in epsilons.items():
        if not isinstance(value, (int, float)):
            raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass a float")
        if not 0 <= value < math.inf:
            raise ValueError(f"{name}={value} is out of range; pass a finite value of 0 or more")
    check_counts(num_iters=num_iters, token_tile=1 if token_tile is None else token_tile)
    if not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} is not a name; pass a string such as 'auto'")
    options = MhcOptions(
        float(hc_eps),
        float(norm_eps),
        num_iters,
        float(projection_eps),
        bool(eps_inside_sqrt),
        bool(round_mixes),
    )
    return Settings(options, token_tile, backend)


def checked_inputs(inputs: MhcInputs, closes: bool = False) -> MhcInputs:
    """The inputs as given, except that autocast's `previous_output` takes the streams' dtype."""
    residual = inputs.residual
    if not isinstance(residual, Tensor):
        raise TypeError(f"residual is a {type(residual).__name__}; pass a tensor")
    if residual.dim() < 2 or 0 in residual.shape[-2:]:
        raise ValueError(
            f"residual has shape {list(residual.shape)}; pass [..., num_streams, hidden_size], "
            "with both at least 1"
        )
    if residual.dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"residual has dtype {residual.dtype}; use one of {ACTIVATION_DTYPES}")
    *leading, n, hidden = residual.shape
    dtype = residual.dtype
    narrow, fp32, either = (dtype,), (torch.float32,), (torch.float32, dtype)

    missing = [name for name in _PREVIOUS if getattr(inputs, name) is None]
    if 0 < len(missing) < len(_PREVIOUS):
        raise ValueError(
            f"{missing[0]} is None; pass all of {', '.join(_PREVIOUS)}, or none of them to open a "
            "chain"
        )
    if not missing:
        output = inputs.previous_output
        mixed = isinstance(output, Tensor) and output.dtype != residual.dtype
        if mixed and output is not None and _autocast_applies(output):
            inputs = inputs._replace(previous_output=output.to(residual.dtype))
        _check("previous_output", inputs.previous_output, (*leading, hidden), narrow, residual)
        _check("previous_post_mix", inputs.previous_post_mix, (*leading, n), either, residual)
        mix = inputs.previous_residual_mix
        _check("previous_residual_mix", mix, (*leading, n, n), either, residual)
    if inputs.previous_pre_mix is not None:
        _check("previous_pre_mix", inputs.previous_pre_mix, (*leading, n), either, residual)
    if not closes:
        _check("phi", inputs.phi, (n * (n + 2), n * hidden), fp32, residual)
        _check("alpha", inputs.alpha, (3,), fp32, residual)
        _check("bias", inputs.bias, (n * (n + 2),), fp32, residual)
    if inputs.norm_weight is not None:
        _check("norm_weight", inputs.norm_weight, (hidden,), ACTIVATION_DTYPES, residual)
    return inputs


def check_grads(grads: MhcOutputs, residual: Tensor) -> None:
    *leading, n, hidden = residual.shape
    shapes = ((n, hidden), (n,), (n,), (n, n), (hidden,))
    for name, grad, shape in zip(MhcOutputs._fields, grads, shapes, strict=True):
        if grad is not None:
            dtypes = (torch.float32, residual.dtype) if name.endswith("mix") else (residual.dtype,)
            _check(f"grad_{name}", grad, (*leading, *shape), dtypes, residual)


def _autocast_applies(tensor: Tensor) -> bool:
    return tensor.dtype in ACTIVATION_DTYPES and torch.is_autocast_enabled(tensor.device.type)


def _check(
    name: str, value: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], residual: Tensor
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor of {list(shape)}")
    if value.shape != shape:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; beside a residual of {list(residual.shape)} "
            f"it must be {list(shape)}"
        )
    if value.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise TypeError(
            f"{name} has dtype {value.dtype}; beside a {residual.dtype} residual it must be "
            f"{allowed}"
        )
    if value.device != residual.device:
        raise ValueError(
            f"{name} is on device {value.device}; move it to the residual's, {residual.device}"
        )
