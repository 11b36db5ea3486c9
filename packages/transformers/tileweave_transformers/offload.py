"""Keeps experts in host memory, wherever the rest of their model is moved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_PLANS = ("auto", "balanced", "balanced_low_0", "sequential")


def is_offloaded(experts: nn.Module) -> bool:
    return "_apply" in vars(experts)


def set_offloaded(experts: nn.Module, offloaded: bool) -> None:
    vars(experts).pop("_apply", None)
    if offloaded:
        vars(experts.cpu())["_apply"] = partial(apply_on_host, experts)


def apply_on_host(module: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """`Module._apply`, which `to` and `cuda` call, with only the change of dtype."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", convert(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)

    return nn.Module._apply(module, cast, recurse)


def one_device(device_map: Any) -> torch.device | None:
    """The device for all but the experts."""
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map in _PLANS:
        raise ValueError(
            f"device_map={device_map!r} does not work with offload_experts=True; name one device, "
            "such as 'cuda'"
        )
    return None if device_map is None else torch.device(device_map)
