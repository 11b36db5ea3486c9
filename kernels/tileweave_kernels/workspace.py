"""Memory that lives for one pass."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_plan import Plan
from tileweave_plan.geometry import GEOMETRIES, geometry_of
from tileweave_plan.reuse import StorageReuse

_hosts: WeakKeyDictionary[Plan[Any], dict[tuple[str, ...], dict[str, str]]] = WeakKeyDictionary()


def allocate(
    plan: Plan[Any], shapes: Mapping[str, tuple[int, ...]], like: Tensor
) -> dict[str, Tensor]:
    """Uninitialised buffers for those of `shapes` that the plan writes.

    Two of the same shape are one tensor if the planner proves that the plan allows it, unless
    a debug dump is going to read them.
    """
    written = {name for op in plan.ops for name in op.writes}
    names = tuple(name for name in shapes if name in written)
    hosts = {} if observe.reads_buffers() else _shared_storage(plan, names)
    shared = {name: host for name, host in hosts.items() if shapes[name] == shapes[host]}
    buffers = {
        name: torch.empty(shapes[name], dtype=like.dtype, device=like.device)
        for name in names
        if name not in shared
    }
    return buffers | {name: buffers[host] for name, host in shared.items()}


def _shared_storage(plan: Plan[Any], names: tuple[str, ...]) -> dict[str, str]:
    """Proved once for each plan. Nothing is shared in a plan whose footprints are unknown."""
    answers = _hosts.setdefault(plan, {})
    if names not in answers:
        known = type(plan.spec) in GEOMETRIES
        answers[names] = StorageReuse(geometry_of(plan).group()).hosts(names) if known else {}
    return answers[names]
