"""Memory that lives for one pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tileweave_plan import Plan


def allocate(plan: Plan, shapes: Mapping[str, tuple[int, ...]], like: Tensor) -> dict[str, Tensor]:
    """Uninitialised buffers for those of `shapes` that the plan writes."""
    written = {name for op in plan.ops for name in op.writes}
    return {
        name: torch.empty(shape, dtype=like.dtype, device=like.device)
        for name, shape in shapes.items()
        if name in written
    }
