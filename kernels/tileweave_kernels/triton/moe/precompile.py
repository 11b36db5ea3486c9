"""Compiles a MoE layer's kernels ahead of its first call."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tileweave_kernels.common.link import Link, Place, window_fields
from tileweave_kernels.common.moe import STACKS, LaunchMode, Tensors
from tileweave_kernels.common.step import random_step, run_step
from tileweave_kernels.triton.moe.launch import TritonMoeProgram
from tileweave_kernels.triton.tile_table import Tiling
from tileweave_plan import token_bucket
from tileweave_plan.moe import MoeSpec


def rehearse(
    spec: MoeSpec,
    tiling: Tiling,
    stacks: Tensors,
    launch: LaunchMode = "auto",
    place: Place | None = None,
    **fields: Any,
) -> None:
    """Inside `compile_only`, makes every launch of a step. The kernels serve every rank.

    `stacks` are meta tensors with the strides of the real parameters and of their gradients.
    `fields` are for `run_step`.
    """
    spec, link = replace(spec, num_tokens=token_bucket(1)), None
    step = random_step(spec, torch.device("meta"))
    tensors, x = {n: t for n, t in step.items() if n not in STACKS} | stacks, step["x"]
    if place:
        sizes = (place.num_ranks, place.transport == "pull", spec.num_tokens, place.num_rows)
        more = {"addresses": ((1,), torch.int64), "watchdog": ((1,), torch.int32)}
        layouts = (window_fields(spec, *sizes) | more).items()
        window = {name: x.new_empty(shape, dtype=dtype) for name, (shape, dtype) in layouts}
        link = Link(place, None, 1.0, None, place.num_rows, [window] * place.num_ranks)
    run = partial(TritonMoeProgram(spec, tiling, launch).run, link=link)
    for dtype in (torch.int32, torch.int64):
        run_step(run, tensors | {"ids": step["ids"].to(dtype)}, **fields)
