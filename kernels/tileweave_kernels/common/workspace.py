"""Memory that lives for one pass."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tileweave_kernels.common import observe
from tileweave_plan import Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.lodging import Lodging, lodgings
from tileweave_plan.reuse import shared_storage

_hosts: WeakKeyDictionary[Plan[Any], dict[tuple[str, ...], dict[str, str]]] = WeakKeyDictionary()


def allocate(
    plan: Plan[Any],
    shapes: Mapping[str, tuple[int, ...]],
    like: Tensor,
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> dict[str, Tensor]:
    """Uninitialised buffers for those of `shapes` that the plan writes. `like` has the usual dtype.

    Two of the same shape are one tensor if the planner proves that the plan allows it, unless
    a debug dump is going to read them.
    """
    buffers: dict[str, Tensor] = {}
    dtype, device, shares = like.dtype, like.device, not observe.reads_buffers()
    for name, host in _hosts_of(plan, tuple(shapes)).items():
        if shares and host != name and shapes[name] == shapes[host]:
            buffers[name] = buffers[host]
        else:
            own = dtypes.get(name, dtype) if dtypes else dtype
            buffers[name] = torch.empty(shapes[name], dtype=own, device=device)
    return buffers


def _hosts_of(plan: Plan[Any], names: tuple[str, ...]) -> dict[str, str]:
    """The buffer whose storage each one takes, in the order of their writers. Proved once."""
    answers = _hosts.setdefault(plan, {})
    if names not in answers:
        written = [name for op in plan.ops for name in op.writes if name in names]
        answers[names] = {name: name for name in written} | shared_storage(plan, written)
    return answers[names]


def allocate_for_launches(
    plan: Plan[Any],
    shapes: Mapping[str, tuple[int, ...]],
    like: Tensor,
    dtypes: Mapping[str, torch.dtype],
    results: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """As `allocate`, for one launch an op. Buffers may also lie in `results` not yet written."""
    dtype, device = like.dtype, like.device
    spare = {name: t for name, t in results.items() if _is_spare(t)}
    wanted = tuple([(name, shape, dtypes.get(name, dtype)) for name, shape in shapes.items()])
    offered = tuple([(name, t.numel(), t.dtype) for name, t in spare.items()])
    buffers: dict[str, Tensor] = {}
    for name, own, strides, (host, offset) in _lodged(plan, wanted, offered):
        if host == name:
            buffers[name] = torch.empty(shapes[name], dtype=own, device=device)
        else:
            room = spare[host] if host in spare else buffers[host]
            buffers[name] = room.as_strided(shapes[name], strides, room.storage_offset() + offset)
    return buffers


def _is_spare(result: Tensor) -> bool:
    """Without gaps, which may be somebody else's, and aligned as a new tensor is."""
    return (result.is_contiguous() or result.mT.is_contiguous()) and result.data_ptr() % 16 == 0


@lru_cache(maxsize=PLANS_KEPT)
def _lodged(
    plan: Plan[Any],
    wanted: tuple[tuple[str, tuple[int, ...], torch.dtype], ...],
    offered: tuple[tuple[str, int, torch.dtype], ...],
) -> list[tuple[str, torch.dtype, tuple[int, ...], Lodging]]:
    found = []
    for dtype in dict.fromkeys(dtype for *_, dtype in wanted):
        shapes = {name: shape for name, shape, own in wanted if own == dtype}
        results = {name: size for name, size, own in offered if own == dtype}
        for name, place in lodgings(plan, {n: prod(s) for n, s in shapes.items()}, results).items():
            strides = tuple(prod(shapes[name][axis + 1 :]) for axis in range(len(shapes[name])))
            found.append((name, dtype, strides, place))
    return found
