"""Turns a call's tensors into kernel arguments, for one rank's kernels and for several ranks'."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.moe_interface import Experts
from tileweave_kernels.moe_program import Pass
from tileweave_kernels.triton.moe.operands import bind, is_aligned
from tileweave_kernels.triton.moe.stages import GATHERED_FROM, OPERANDS, Stage, Storage, Variant
from tileweave_plan.moe.graph import AXES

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
    shared = {"routing": job.routing, "weights": buffers["weights"], "x": x}
    if job.plan.direction == "forward":
        return Call(
            **shared,
            z=buffers["y"] if z is None else z,
            z_rows=0 if z is None else buffers["a"].shape[1],
            x_rows=get("x_rows"),
            out_rows=buffers["y_rows"] if returned is None else returned,
            out=buffers["y"],
        )
    return Call(
        **shared,
        z=buffers["z"],
        z_rows=0,
        x_rows=get("x_rows_again", get("x_rows")),
        out_rows=buffers["dx_rows"] if returned is None else returned,
        out=buffers["dx"],
        dy=buffers["dy"],
        dy_rows=get("dy_rows"),
        weighted_a=buffers["weighted_a"],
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


@contextmanager
def operand_buffers(job: Pass) -> Iterator[Buffers]:
    """What the matmuls read and write, by their names in `OPERANDS`, for launches made inside."""
    buffers: Buffers = {name: (tensor,) for name, tensor in job.buffers.items()}
    if job.link:
        buffers["x_rows_again"] = buffers["x_rows"]
    for name, source in GATHERED_FROM.items():
        if name not in buffers and source in buffers:
            buffers[name] = buffers[source]
    experts = _with_equal_strides(job.experts)
    buffers["w1"], buffers["w2"] = experts.gate_up, (experts.down,)
    if job.weight_grads is None:
        yield buffers
        return
    grads = _with_equal_strides(into := job.weight_grads.into)
    buffers["dw1"], buffers["dw2"] = grads.gate_up, (grads.down,)
    yield buffers
    if grads is not into:
        for grad, computed in zip(into.gate_up, grads.gate_up, strict=True):
            grad.copy_(computed)


def _with_equal_strides(experts: Experts) -> Experts:
    """One tile reads both halves of W1 with one set of strides."""
    if experts.gate_up[0].stride() == experts.gate_up[-1].stride():
        return experts
    dense = torch.contiguous_format
    return experts._replace(gate_up=tuple(t.clone(memory_format=dense) for t in experts.gate_up))


def variant_of(buffers: Buffers, job: Pass) -> Variant:
    def storage(tensors: tuple[Tensor, ...]) -> Storage:
        first = tensors[0]
        return Storage(first.stride(), first.itemsize, len(tensors) == 1 and is_aligned(first))

    w1, w2 = storage(buffers["w1"]), storage(buffers["w2"])
    tf32 = w1.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "tf32" if tf32 else "ieee"
    sends_x = job.link is None or job.link.sends_x
    if job.weight_grads is None:
        return Variant(w1, w2, None, None, False, job.activation, precision, sends_x)
    dw1, dw2 = storage(buffers["dw1"]), storage(buffers["dw2"])
    return Variant(
        w1, w2, dw1, dw2, job.weight_grads.accumulate, job.activation, precision, sends_x
    )


def operands_of(stage: Stage, buffers: Buffers) -> list[Any]:
    """The left, right and output operand. An op that is no matmul has none."""
    if stage.op not in OPERANDS:
        return [None] * 3
    views, names = (stage.left, stage.right, stage.out), OPERANDS[stage.op]
    return [bind(view, buffers[name]) for view, name in zip(views, names, strict=True) if view]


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

    return {
        name: packed(t) if t.dim() == 3 and name in AXES else t for name, t in job.buffers.items()
    }
