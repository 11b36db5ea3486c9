"""Turns a call's tensors into kernel arguments, for one rank's kernels and for several ranks'."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.common.moe_executable import Pass
from tileweave_kernels.triton.moe.fp8.tiles import Tiles, bind_tiles, decoded
from tileweave_kernels.triton.moe.operands import View, bind, is_aligned
from tileweave_kernels.triton.moe.stages import Casts, Stage, Storage, Variant
from tileweave_plan.moe.graph import AXES, layouts

_captured: dict[int, Tensor] = {}
"""Tables that a CUDA graph reads, which must outlive their cache."""

Buffers = dict[str, tuple[Tensor, ...]]


class Call(NamedTuple):
    """The tensors that tasks reach through plain pointers. None where a pass has no such tensor."""

    routing: Tensor
    weights: Tensor
    x: Tensor
    z: Tensor
    z_rows: int
    """How many rows of a block the forward puts in z: all, or none if no backward follows."""
    x_rows: Tensor | None
    out_rows: Tensor
    """The rows of y or of dx."""
    out: Tensor
    dy: Tensor | None = None
    dy_rows: Tensor | None = None
    weighted_a: Tensor | None = None
    dweight_parts: Tensor | None = None
    dweights: Tensor | None = None


def call_of(job: Pass) -> Call:
    """One rank's, or that of a rank of a group as the source of its tokens."""
    buffers, get = job.buffers, job.buffers.get
    x, z, returned = buffers["x"], get("z"), get("returned")
    shared = (job.routing, buffers["weights"], x)
    if job.plan.direction == "forward":
        return Call(
            *shared,
            z=buffers["y"] if z is None else z,
            z_rows=0 if z is None else job.plan.spec.split.block_rows or 0,
            x_rows=get("x_rows"),
            out_rows=buffers["y_rows"] if returned is None else returned,
            out=buffers["y"],
        )
    return Call(
        *shared,
        z=buffers["z"],
        z_rows=0,
        x_rows=get("x_rows_again", get("x_rows")),
        out_rows=buffers["dx_rows"] if returned is None else returned,
        out=buffers["dx"],
        dy=buffers["dy"],
        dy_rows=get("dy_rows"),
        weighted_a=get("weighted_a"),
        dweight_parts=get("returned_dweights", buffers["dweight_parts"]),
        dweights=buffers["dweights"],
    )


def owner_of(job: Pass, source: Call, routing: Tensor) -> Call:
    """That of a rank of a group as the owner of its experts."""
    return source._replace(
        routing=routing,
        weights=job.buffers["row_weights"],
        out_rows=job.buffers["y_rows" if source.dy is None else "dx_rows"],
        dweight_parts=job.buffers.get("dweight_parts"),
    )


class Added(NamedTuple):
    """The operands of a matmul's low-rank term, and its bias. None for what it lacks."""

    low: Any
    factor: Any
    bias: Any


class Fp8Operands(NamedTuple):
    """What an FP8 op has in place of `Added`. None for what it lacks."""

    left: Tensor | None
    right: Tensor | None
    """The operands again, as pointers to read their scales through."""
    bias: Any
    exact: Any
    by_rows: Tensor | None
    by_columns: Tensor | None
    weighted_a: Tensor | None


def operand_stacks(job: Pass) -> Buffers:
    """The parameters and the gradients that are wanted. `copy_back` follows the launches."""
    stacks: Buffers = {name: (stack,) for name, stack in job.experts.items()}
    if job.weight_grads:
        stacks |= {"d" + name: (grad,) for name, grad in job.weight_grads.into.items()}
    for gate, up in (("w1", "up"), ("dw1", "dup")):
        if up in stacks:
            stacks[gate] = _with_equal_strides(*stacks[gate], *stacks.pop(up))
    return stacks


def copy_back(job: Pass, stacks: Buffers) -> None:
    """The gradients that were computed in copies."""
    grads = job.weight_grads
    if grads and "up" in grads.into and stacks["dw1"][0] is not grads.into["w1"]:
        for grad, computed in zip(grads.into.parts("w1"), stacks["dw1"], strict=True):
            grad.copy_(computed)


def _with_equal_strides(*halves: Tensor) -> tuple[Tensor, ...]:
    """One tile reads both halves of W1 with one set of strides."""
    if halves[0].stride() == halves[1].stride():
        return halves
    return tuple(half.clone(memory_format=torch.contiguous_format) for half in halves)


def variant_of(stacks: Buffers, job: Pass) -> Variant:
    def storage(tensors: tuple[Tensor, ...]) -> Storage:
        first = tensors[0]
        return Storage(first.stride(), first.itemsize, len(tensors) == 1 and is_aligned(first))

    wide = job.experts.down.itemsize == 4
    tf32 = wide and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Variant(
        tuple([(name, storage(tensors)) for name, tensors in stacks.items()]),
        job.weight_grads is not None and job.weight_grads.accumulate,
        job.activation,
        "tf32" if tf32 else "ieee",
        job.link is None or job.link.sends_x,
    )


def operands_of(stage: Stage, job: Pass, stacks: Buffers) -> list[Any]:
    """The left, right and output operand and the `Added`, with None for any that the op lacks."""
    if stage.fp8:
        return _fp8_operands(stage, stage.fp8, job, stacks)
    views: Any = (stage.left, stage.right, stage.out, stage.low, stage.factor, stage.bias)
    left, right, out, *added = [
        view and bind(view, stacks.get(view.name) or (job.buffers[view.name],)) for view in views
    ]
    return [left, right, out, Added(*added) if any(added) else None]


def _fp8_operands(stage: Stage, casts: Casts, job: Pass, stacks: Buffers) -> list[Any]:
    def bound(view: View | Tiles | None) -> tuple[Any, Tensor | None]:
        if view is None:
            return None, None
        tensors = stacks.get(view.name) or (job.buffers[view.name],)
        if isinstance(view, Tiles):
            return bind_tiles(view, tensors[0]), tensors[0]
        return bind(view, tensors), None

    views = (stage.left, stage.right, stage.out, stage.bias, stage.low)
    (left, right, out, bias, exact), pointers = zip(*map(bound, views), strict=True)
    written = [job.buffers[name] if name else None for name in vars(casts).values()]
    return [left, right, out, Fp8Operands._make((*pointers[:2], bias, exact, *written))]


def hold(*tables: Tensor) -> None:
    """Keeps cached tables' memory from being reused while a stream or a graph may read it."""
    if not tables[0].is_cuda:
        return
    if torch.cuda.is_current_stream_capturing():
        _captured.update({id(table): table for table in tables})
    else:
        stream = torch.cuda.current_stream(tables[0].device.index)
        for table in tables:
            table.record_stream(stream)


def without_padding(job: Pass, counts: Tensor) -> dict[str, Tensor]:
    """The buffers, with each stack of blocks as plain rows. `counts` are the experts' rows."""
    counts, height = counts.cpu().long(), job.plan.spec.split.block_rows
    assert height is not None
    gaps = -counts % height
    rows = torch.arange(int(counts.sum())) + (gaps.cumsum(0) - gaps).repeat_interleave(counts)

    def packed(blocks: Tensor) -> Tensor:
        halves = blocks.unflatten(1, (-1, height)).transpose(1, 2)
        return halves.flatten(0, 1).flatten(1)[rows.to(blocks.device)]

    def plain(name: str, tensor: Tensor) -> Tensor:
        if tensor.dim() == 4:
            tensor = decoded(tensor, layouts(job.plan.spec.shape)[name], name.endswith("8t"))
        return packed(tensor) if tensor.dim() == 3 and name in AXES else tensor

    return {name: plain(name, tensor) for name, tensor in job.buffers.items()}
