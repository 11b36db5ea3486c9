"""Binds an `sm90` plan to a token count: its launches, their arguments and their workspaces.

A kernel's parameters are bound by name: to a size from the plan, or else to a buffer of the pass.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from triton import next_power_of_2

from tileweave_kernels.common.mhc import BUFFER_NAMES, MhcOptions
from tileweave_kernels.triton.mhc.configs import Config, config_of
from tileweave_kernels.triton.offline import SHARED_MEMORY
from tileweave_kernels.triton.relaunch import Launcher
from tileweave_plan import Plan
from tileweave_plan.cache import PLANS_KEPT
from tileweave_plan.mhc.graph import MhcOp, MhcSpec
from tileweave_plan.sizes import ceil_div

type Layout = tuple[tuple[int, ...], torch.dtype]

_WORKSPACE_ALIGNMENT = 512


class Launch(NamedTuple):
    op: str
    config: Config
    grid: tuple[int, int, int]
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]
    """Takes the kernel's buffers from the pass's tensors and workspaces."""
    sizes: tuple[Any, ...]
    """The arguments that follow the buffers."""


class Workspaces(NamedTuple):
    """A pass's workspaces lie in one FP32 allocation, since each one more costs host time."""

    layouts: list[Layout | None]
    offsets: list[int]
    """In bytes."""
    num_floats: int

    def views(self, memory: Tensor) -> list[Tensor | None]:
        def view(offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return memory[offset // 4 :].view(dtype)[: math.prod(shape)]

        places = zip(self.offsets, self.layouts, strict=True)
        return [None if layout is None else view(offset, *layout) for offset, layout in places]


class Bound(NamedTuple):
    launches: list[Launch]
    workspaces: Workspaces
    launchers: dict[Hashable, list[Launcher]]
    """One for each launch, once they have run on a device with some dtypes."""


@lru_cache(PLANS_KEPT)
def bind(plan: Plan[MhcSpec], options: MhcOptions, num_tokens: int, arch: int, run: int) -> Bound:
    spec, ops = plan.spec, cast(tuple[MhcOp, ...], plan.ops)
    across = Counter({op.name: ceil_div(spec.hidden_size, op.columns) for op in ops})
    down = Counter({op.name: ceil_div(num_tokens, op.rows or num_tokens) for op in ops})
    sizes = options._asdict() | {
        "num_tokens": num_tokens,
        "num_splits": across["streams" if plan.direction == "forward" else "streams_grad"],
        "num_ranges": down["parameter_grad"],
        "num_logit_sums": down["mapping_grad"],
        "N": spec.num_streams,
        "H": spec.hidden_size,
        "K": spec.num_logits,
        "K_BLOCK": max(next_power_of_2(spec.num_logits), 16),
        "SHIFTED": spec.shifted,
        "NUM_OVERLAPS": across["parameter_grad"],
        "NUM_ITERS": options.num_iters,
        "EPS_INSIDE_SQRT": options.eps_inside_sqrt,
    }
    shared_bytes = SHARED_MEMORY.get(arch, min(SHARED_MEMORY.values()))
    layouts = _layouts(spec, {step for op in ops for step in op.steps}, sizes)
    names = (*BUFFER_NAMES[plan.direction], *layouts)
    places = {name: index for index, name in enumerate(names)}
    if layouts["packed_phi"] is None:
        places["packed_phi"] = places["phi"]
    launches = []
    for op in ops:
        config = config_of(op, spec, shared_bytes, run)
        launches.append(_launch(op, config, down[op.name] * across[op.name], sizes, places))
    return Bound(launches, _pack([*layouts.values()]), {})


def _launch(
    op: MhcOp, config: Config, num_tasks: int, sizes: dict[str, Any], places: dict[str, int]
) -> Launch:
    rows = op.rows or 0
    sizes = sizes | {
        "ROWS": rows,
        "COLUMNS": op.columns,
        "BLOCK": config.block,
        "STAGES": config.stages,
        "GROUP": config.group,
        "RUN": rows * config.block // (32 * config.warps),
        "split_blocks": op.columns // config.block,
        "range_blocks": rows // config.block,
    }
    names = config.kernel.arg_names
    buffers = [places[name] for name in names if name not in sizes]
    rest = tuple(sizes[name] for name in names[len(buffers) :])
    return Launch(op.name, config, (num_tasks, 1, 1), itemgetter(*buffers), rest)


def _pack(layouts: list[Layout | None]) -> Workspaces:
    sizes = (0 if each is None else math.prod(each[0]) * each[1].itemsize for each in layouts)
    *offsets, end = accumulate((size + -size % _WORKSPACE_ALIGNMENT for size in sizes), initial=0)
    return Workspaces(layouts, offsets, end // 4)


def _layouts(spec: MhcSpec, steps: set[str], sizes: dict[str, Any]) -> dict[str, Layout | None]:
    """Each workspace's layout, or None where the plan lacks the step that needs it."""
    n, hidden, num_logits = spec.num_streams, spec.hidden_size, spec.num_logits
    num_tokens, num_splits = sizes["num_tokens"], sizes["num_splits"]
    halves, operand = (2, torch.bfloat16) if spec.dtype == "bfloat16" else (1, torch.float32)

    def layout(step: str, *shape: int, dtype: torch.dtype = torch.float32) -> Layout | None:
        return (shape, dtype) if step in steps else None

    return {
        "packed_phi": layout("pack_phi", halves, num_logits, n * hidden, dtype=operand),
        "projection_sums": layout("projection", num_splits, num_tokens, num_logits + 1),
        "pre_sums": layout("pre_grad", num_tokens, n),
        "grad_projected": layout(
            "mapping_grad", num_tokens, halves, sizes["K_BLOCK"], dtype=operand
        ),
        "stream_gain": layout("mapping_grad", num_tokens),
        "logit_sums": layout("mapping_grad", sizes["num_logit_sums"], 2, num_logits),
        "phi_sums": layout("phi_grad", sizes["num_ranges"], num_logits, n * hidden),
        "norm_weight_sums": layout("norm_grad", sizes["num_ranges"], hidden),
        "overlap_sums": layout("norm_grad", sizes["NUM_OVERLAPS"], num_tokens),
        "overlap": layout("overlap_sum", num_tokens),
        "mix_sums": layout("mix_sum", num_splits, num_logits, num_tokens),
    }
