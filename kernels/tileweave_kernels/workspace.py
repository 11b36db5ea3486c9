"""Memory that lives for one pass."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tileweave_kernels import observe
from tileweave_plan import Plan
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
