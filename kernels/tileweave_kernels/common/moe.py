"""What a backend is told about a pass of the routed expert FFN, and what it is given to run it.

T tokens, H hidden size, I expert width, L experts, K routes a token. Tensors go by the names of
`tileweave_plan.moe.graph`, and all have been checked:

    x, y, dy, dx        [T, H], contiguous and aligned to 16 bytes, as are the next two rows
    weights, dweights   [T, K] in FP32
    ids                 [T, K], or the [L] counts of sorted rows, which may be on the host
    w1, w2, bias1, ...  stacks: [L, outputs, inputs] with any strides. A bias has one input. Of a
                        (gate, up) pair, "w1" is the gate and "up" has the same strides.
    w1_scales, ...      of a matrix that has one of the spec's `packings`. Its stack is then bytes.
    dw1, dw2, ...       the stacks' gradients, where they are wanted
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common.link import Link, Place
from tileweave_plan import Direction
from tileweave_plan.moe.graph import PARAMETERS

type Tensors = dict[str, Tensor]
type LaunchMode = Literal["auto", "megakernel", "staged"]

type Executable = Callable[[Tensors, Link | None], Tensors]
"""Runs a pass: writes y, or dx, dweights and the stacks' gradients. It returns what the next part
of the step needs, and gets that back among its tensors. One rank's forward returns "routing", of
`MoeKernels.routing_size` int32 values, and with `keep` a "z" of [T·K, z_width]."""

ALIGNMENT = 16
UP_OF = {"w1": "up", "dw1": "dup", "w1_scales": "up_scales"}
SCALES_OF = {name: f"{name}_scales" for name in ("w1", "up", "w2")}
GRADS = frozenset(f"d{name}" for name in (*PARAMETERS, "up"))
STACKS = GRADS.union(PARAMETERS, ["up"], SCALES_OF.values())


class Stack(NamedTuple):
    """How a parameter or its gradient lies in memory."""

    name: str
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int
    """Its address, modulo `ALIGNMENT`."""


class PassSignature(NamedTuple):
    """All that an executable depends on, beside its program."""

    direction: Direction
    device: torch.device
    stacks: tuple[Stack, ...]
    ids_dtype: torch.dtype | None
    observed: Literal["times", "buffers"] | None
    """What the profiler or the debug dump wants of it."""
    place: Place | None
    rows: Literal["routed", "sorted", "reversed"] = "routed"
    """Sorted rows have one route each. Reversed ones start with the last expert's."""
    keep: bool = True
    """Whether a backward follows."""
    accumulate: bool = False
    """Whether the stacks' gradients are FP32 and added to, or else overwritten."""
    part: Literal["whole", "dgrad", "wgrad"] = "whole"
    """A delayed backward writes dx and dweights in "dgrad", and returns every tensor that "wgrad"
    reads. That part writes the stacks' gradients."""
    sends_x: bool = True
    """False in a group's backward in which no rank wants the stacks' gradients."""


def parts_of(tensors: Mapping[str, Tensor], name: str) -> tuple[Tensor, ...]:
    """A stack, or both of a (gate, up) pair."""
    up = UP_OF.get(name, "")
    return (tensors[name], tensors[up]) if up in tensors else (tensors[name],)
