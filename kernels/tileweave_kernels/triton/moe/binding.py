"""Turns a call's tensors into kernel arguments, for one rank's kernels and for several ranks'."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileweave_kernels.moe_interface import Experts, WeightGrads
from tileweave_kernels.triton.moe.operands import bind, is_aligned
from tileweave_kernels.triton.moe.stages import OPERANDS, Stage, Storage, Variant, buffer_shape
from tileweave_kernels.triton.moe.tiling import Tiling
from tileweave_plan.moe import MoeSpec

WORKERS_AN_SM = 4  # Those that do not fit start late, find no ticket and leave.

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


def row_shapes(
    names: Sequence[str], spec: MoeSpec, block_rows: int, num_blocks: int
) -> dict[str, tuple[int, ...]]:
    matrices = {name: buffer_shape(name, spec, block_rows) for name in names}
    return {
        name: (num_blocks, halves * height, width)
        for name, (halves, height, width) in matrices.items()
    }


@contextmanager
def weight_buffers(experts: Experts, weight_grads: WeightGrads | None) -> Iterator[Buffers]:
    """The weights and their gradients, for a launch made inside."""
    experts = _with_equal_strides(experts)
    buffers: Buffers = {"w1": experts.gate_up, "w2": (experts.down,)}
    if weight_grads is None:
        yield buffers
        return
    grads = _with_equal_strides(weight_grads.into)
    yield buffers | {"dw1": grads.gate_up, "dw2": (grads.down,)}
    if grads is not weight_grads.into:
        for grad, computed in zip(weight_grads.into.gate_up, grads.gate_up, strict=True):
            grad.copy_(computed)


def _with_equal_strides(experts: Experts) -> Experts:
    """One tile reads both halves of W1 with one set of strides."""
    if experts.gate_up[0].stride() == experts.gate_up[-1].stride():
        return experts
    dense = torch.contiguous_format
    return experts._replace(gate_up=tuple(t.clone(memory_format=dense) for t in experts.gate_up))


def variant_of(buffers: Buffers, limit: float | None, weight_grads: WeightGrads | None) -> Variant:
    def storage(tensors: tuple[Tensor, ...]) -> Storage:
        first = tensors[0]
        return Storage(first.stride(), first.itemsize, len(tensors) == 1 and is_aligned(first))

    w1, w2 = storage(buffers["w1"]), storage(buffers["w2"])
    tf32 = w1.itemsize == 4 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "tf32" if tf32 else "ieee"
    if weight_grads is None:
        return Variant(w1, w2, None, None, False, limit, precision)
    dw1, dw2 = storage(buffers["dw1"]), storage(buffers["dw2"])
    return Variant(w1, w2, dw1, dw2, weight_grads.accumulate, limit, precision)


def operands_of(stage: Stage, buffers: Buffers) -> list[Any]:
    views = (stage.left, stage.right, stage.out)
    names = OPERANDS[stage.op]
    return [bind(view, buffers[name]) for view, name in zip(views, names, strict=True) if view]


def megakernel_operands(matmuls: Sequence[Stage], buffers: Buffers) -> list[Any]:
    """Three arguments for each of four matmuls."""
    operands = [operand for stage in matmuls for operand in operands_of(stage, buffers)]
    return operands + [None] * (12 - len(operands))


def megakernel_options(matmuls: Sequence[Stage], tiling: Tiling) -> dict[str, int]:
    return {
        "num_warps": max(stage.warps for stage in matmuls),
        "num_stages": min(tiling.w1_grad.stages, tiling.w2_grad.stages),
    }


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


def named_tensors(
    call: Call, blocks: Mapping[str, Tensor], rows_per_expert: Tensor, block_rows: int
) -> dict[str, Tensor]:
    """A pass's tensors as observers take them, with `blocks` as plain [rows, columns]."""
    counts = rows_per_expert.cpu().long()
    padding = -counts % block_rows
    rows = torch.arange(int(counts.sum())) + (padding.cumsum(0) - padding).repeat_interleave(counts)

    def pack(buffer: Tensor) -> Tensor:
        halves = buffer.unflatten(1, (-1, block_rows)).transpose(1, 2)
        return halves.flatten(0, 1).flatten(1)[rows.to(buffer.device)]

    named = {"x": call.x, "weights": call.weights} | {name: pack(blocks[name]) for name in blocks}
    if call.dy is None or call.dweights is None:
        return named | {"y": call.out} | ({"z": call.z} if call.z_rows else {})
    return named | {"z": call.z, "dy": call.dy, "dx": call.out, "dweights": call.dweights}
