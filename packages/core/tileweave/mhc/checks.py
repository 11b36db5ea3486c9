"""Turns a caller's mistake into an error that names the argument, the value and the fix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave.tensors import ACTIVATION_DTYPES, MOST_ROWS, check_counts, check_dense
from tileweave_kernels.common.mhc import MhcInputs, MhcOptions

MOST_ITERS = 1000
"""The backward holds every iteration's matrix."""
_LAUNCHES = ("auto", "megakernel", "staged")
_PREVIOUS = ("previous_output", "previous_post_mix", "previous_residual_mix")


class Settings(NamedTuple):
    options: MhcOptions
    token_tile: int | None
    backend: str
    launch: str

    def flat(self) -> tuple[object, ...]:
        """As the operators take them."""
        return *self.options, self.token_tile, self.backend, self.launch


def checked_settings(
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    num_iters: int = 20,
    projection_eps: float | None = None,
    eps_inside_sqrt: bool = True,
    round_mixes: bool = False,
    token_tile: int | None = None,
    backend: str = "auto",
    launch: str = "auto",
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
    if num_iters > MOST_ITERS:
        raise ValueError(f"num_iters={num_iters} is over the limit; pass at most {MOST_ITERS}")
    if not isinstance(backend, str):
        raise TypeError(f"backend={backend!r} is not a name; pass a string such as 'auto'")
    if launch not in _LAUNCHES:
        raise ValueError(f"launch={launch!r} is unknown; use one of {_LAUNCHES}")
    options = MhcOptions(
        float(hc_eps),
        float(norm_eps),
        num_iters,
        float(projection_eps),
        bool(eps_inside_sqrt),
        bool(round_mixes),
    )
    return Settings(options, token_tile and min(token_tile, MOST_ROWS), backend, launch)


def check_inputs(inputs: MhcInputs, closes: bool = False) -> None:
    residual = inputs.residual
    check_dense("residual", residual)
    if residual.dim() < 2 or 0 in residual.shape[-2:]:
        raise ValueError(
            f"residual has shape {list(residual.shape)}; pass [..., num_streams, hidden_size], "
            "with both at least 1"
        )
    if residual.dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"residual has dtype {residual.dtype}; use one of {ACTIVATION_DTYPES}")
    *leading, n, hidden = residual.shape
    if math.prod(leading) > MOST_ROWS:
        raise ValueError(
            f"residual has {math.prod(leading)} tokens; pass at most {MOST_ROWS} a call"
        )
    dtype = residual.dtype
    narrow, fp32, either = (dtype,), (torch.float32,), (torch.float32, dtype)

    missing = [name for name in _PREVIOUS if getattr(inputs, name) is None]
    if 0 < len(missing) < len(_PREVIOUS):
        raise ValueError(
            f"{missing[0]} is None; pass all of {', '.join(_PREVIOUS)}, or none of them to open a "
            "chain"
        )
    if not missing:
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


def check_results(inputs: MhcInputs, given: Mapping[str, Tensor | None]) -> None:
    """Of a backward: the results' gradients, and the results that it reads."""
    residual, prepares = inputs.residual, inputs.phi is not None
    *leading, n, hidden = residual.shape
    shapes = {
        "new_residual": (n, hidden),
        "pre_mix": (n,),
        "post_mix": (n,),
        "residual_mix": (n, n),
    }
    shapes |= {"block_input": (hidden,), "statistics": (n * (n + 2) + 2,)}
    needed = {
        "new_residual": inputs.previous_output is not None,
        "pre_mix": prepares,
        "statistics": prepares,
    }
    for name, tensor in given.items():
        if tensor is not None or needed.get(name):
            dtypes = [torch.float32] * name.endswith(("mix", "statistics"))
            dtypes += [residual.dtype] * (name != "statistics")
            shape = (*leading, *shapes[name.removeprefix("grad_")])
            _check(name, tensor, shape, dtypes, residual)


def _check(
    name: str, value: Any, shape: Sequence[int], dtypes: Sequence[torch.dtype], residual: Tensor
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor of {list(shape)}")
    check_dense(name, value)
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
